"""The attention function."""

from typing import Any, Literal, overload

from torch import Tensor
from torch.compiler import is_compiling

from .call import compiled, dispatch
from .call.options import Options
from .call.sparsity import Sparsity

_new = tuple.__new__  # A named tuple's own constructor is in Python, and adds 3% to a call's time on the host.


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    return_lse: bool = False,
    backend: str = "auto",
    kernel: str | None = None,
    scratch_limit: int | None = None,
    out: Tensor | None = None,
    sparse: Sparsity | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(q k^T * scale + attn_mask) v, on tensors of [batch, heads, rows, dim] with any strides.

    It also takes what `scaled_dot_product_attention` does: other numbers of axes, broadcasting and autocast.

    `backend` is "auto" (the fastest verified path, which may be PyTorch's), "int8", "precise" (INT8 QK with 16-bit PV)
    or "pytorch". "int8" and "precise" raise `errors.Unsupported` with the reason when they cannot take the call.
    `kernel` forces "portable" or "hopper". `scratch_limit` is in bytes, 128 MiB by default. `return_lse` adds each
    row's log-sum-exp: natural log, float32, [batch, heads, rows]. `out` receives the output, and is returned.
    `sparse` is a `Sparse`, which trades a stated error for speed, or a `BlockMask`; `audit` tells what came of it.
    """
    run = compiled.trace if is_compiling() else dispatch.run
    options = _new(Options, (scale, is_causal, return_lse, scratch_limit, backend, kernel, False, None))
    out, lse = run(q, k, v, attn_mask, out, options, sparse)
    return out if lse is None else (out, lse)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    backend: str = "auto",
    kernel: str | None = None,
    scratch_limit: int | None = None,
    out: Tensor | None = None,
    sparse: Sparsity | None = None,
) -> Tensor:
    """As `attention`, but a call that "int8" or "precise" cannot take goes to PyTorch, with a line in the log."""
    run = compiled.trace if is_compiling() else dispatch.run
    options = _new(Options, (scale, is_causal, False, scratch_limit, backend, kernel, True, None))
    return run(q, k, v, attn_mask, out, options, sparse)[0]
