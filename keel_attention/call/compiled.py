"""Attention as opaque operators for torch.compile: torch.ops.keel.attention, and attention_into for `out`."""

from typing import Any

import torch
from torch import Tensor

from . import arguments, dispatch, fallback, forms
from .arguments import Given, Options
from .call import Result, new_lse, output_layout
from .errors import Unsupported
from .int8 import NEEDS_GRADIENTS
from .sparsity import Sparse

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? mask"
_RETURN_LSE = Options._fields.index("return_lse")
_OPTIONS = (
    "float scale, bool causal, bool return_lse, SymInt? scratch_limit, str backend, str? kernel, bool may_fall_back, "
    "float? tolerance=None, float? density=None, SymInt[]? exact_rows=None"
)


def trace(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor | None, given: Given) -> Result:
    """What torch.compile traces in place of `dispatch.run`."""
    if not forms.is_standard(q, k, v, mask):
        return forms.run_standard(trace, q, k, v, mask, out, given)
    mask, options = arguments.checked(q, k, v, mask, given)
    if out is not None:
        arguments.check_out(out, q, k, v, mask)
        lse = _attention_into(q, k, v, mask, out, *_flattened(options))
    elif not arguments.needs_gradients(q, k, v, mask):
        out, lse = _attention(q, k, v, mask, *_flattened(options))
    elif options.backend == "pytorch" or options.may_fall_back:
        out, lse = fallback.in_one_piece(q, k, v, mask, options)
    else:
        raise Unsupported(NEEDS_GRADIENTS)
    return out, lse if options.return_lse else None


@torch.library.custom_op("keel::attention", mutates_args=(), schema=f"({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor)")
def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    out, lse = dispatch.run(q, k, v, mask, None, _given(*options))
    shape, strides, _ = output_layout(q, v)
    if out.stride() != strides:  # The compiler relies on the promised strides, and PyTorch's kernels choose their own.
        out = q.new_empty_strided(shape, strides).copy_(out)
    return out, _no_lse(q) if lse is None else lse


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    shape, strides, _ = output_layout(q, v)
    return q.new_empty_strided(shape, strides), new_lse(q) if options[_RETURN_LSE] else _no_lse(q)


@torch.library.custom_op(
    "keel::attention_into", mutates_args=("out",), schema=f"({_INPUTS}, Tensor(a!) out, {_OPTIONS}) -> Tensor"
)
def _attention_into(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, *options: Any) -> Tensor:
    _, lse = dispatch.run(q, k, v, mask, out, _given(*options))
    return _no_lse(q) if lse is None else lse


@_attention_into.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, *options: Any) -> Tensor:
    return new_lse(q) if options[_RETURN_LSE] else _no_lse(q)


def _flattened(options: Options) -> tuple[Any, ...]:
    """The operators' arguments."""
    if (sparse := options.sparse) is None:
        return options[:7]
    return *options[:7], sparse.tolerance, sparse.density, [row for rows in sparse.exact_rows for row in rows]


def _given(*flattened: Any) -> Given:
    tolerance, density, rows = (*flattened[7:], None, None, None)[:3]  # Trailing defaults are left out.
    if tolerance is None and density is None:
        return *flattened[:7], None
    return *flattened[:7], Sparse(tolerance, density, zip(rows[::2], rows[1::2], strict=True) if rows else None)


def _no_lse(q: Tensor) -> Tensor:
    return q.new_empty(0, dtype=torch.float32)
