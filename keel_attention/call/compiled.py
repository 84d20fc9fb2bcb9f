"""Attention as opaque operators for torch.compile: torch.ops.keel.attention, and attention_into for `out`."""

from typing import Any

import torch
from torch import Tensor

from ..backends.int8.plan import NEEDS_GRADIENTS
from ..backends.pytorch import pieces
from ..errors import Unsupported
from . import arguments, dispatch, forms
from .layouts import Result, new_lse, output_layout
from .options import Options, checked_options
from .sparsity import BlockMask, Sparse, Sparsity

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? mask"
_RETURN_LSE = Options._fields.index("return_lse")
_OPTIONS = (
    "float? scale, bool causal, bool return_lse, SymInt? scratch_limit, str backend, str? kernel, bool may_fall_back, "
    "float? tolerance=None, float? density=None, SymInt[]? exact_rows=None, Tensor? keep=None, int? size=None"
)


def trace(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor | None, options: Options, sparse: Sparsity | None
) -> Result:
    """What torch.compile traces in place of `dispatch.run`."""
    if not forms.is_standard(q, k, v, mask):
        return forms.run_standard(trace, q, k, v, mask, out, options, sparse)
    mask, options = arguments.checked(q, k, v, mask), checked_options(options, sparse, takes_blocks=True)
    blocks = sparse if isinstance(sparse, BlockMask) else None
    if blocks is not None:
        blocks.check(q, k)
    if out is not None:
        arguments.check_out(out, q, k, v, mask)
        lse = _attention_into(q, k, v, mask, out, *_flattened(options, sparse))
    elif not arguments.needs_gradients(q, k, v, mask):
        out, lse = _attention(q, k, v, mask, *_flattened(options, sparse))
    elif options.backend == "pytorch" or options.may_fall_back:
        out, lse = pieces.in_one_piece(q, k, v, mask, options, blocks)
    else:
        raise Unsupported(NEEDS_GRADIENTS)
    return out, lse if options.return_lse else None


@torch.library.custom_op("keel::attention", mutates_args=(), schema=f"({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor)")
def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    out, lse = dispatch.run(q, k, v, mask, None, *_unflattened(*options))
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
    _, lse = dispatch.run(q, k, v, mask, out, *_unflattened(*options))
    return _no_lse(q) if lse is None else lse


@_attention_into.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, *options: Any) -> Tensor:
    return new_lse(q) if options[_RETURN_LSE] else _no_lse(q)


def _flattened(options: Options, sparse: Sparsity | None) -> tuple[Any, ...]:
    """The operators' arguments."""
    if sparse is None:
        return options[:7]
    if isinstance(sparse, BlockMask):
        return *options[:7], None, None, None, sparse.keep, sparse.size
    return *options[:7], sparse.tolerance, sparse.density, [row for rows in sparse.exact_rows for row in rows]


def _unflattened(*flattened: Any) -> tuple[Options, Sparsity | None]:
    given: tuple[Any, ...] = (*flattened[7:], *[None] * 5)  # Trailing defaults are left out.
    tolerance, density, rows, keep, size = given[:5]
    if keep is not None:
        return Options(*flattened[:7]), BlockMask(keep, size)
    if tolerance is None and density is None:
        return Options(*flattened[:7]), None
    return Options(*flattened[:7]), Sparse(
        tolerance, density, zip(rows[::2], rows[1::2], strict=True) if rows else None
    )


def _no_lse(q: Tensor) -> Tensor:
    return q.new_empty(0, dtype=torch.float32)
