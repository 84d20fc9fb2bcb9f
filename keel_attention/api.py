"""The attention function."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from . import compiled
from .arguments import Call, check_choice, checked_call
from .dispatch import dispatch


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
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(q k^T * scale + attn_mask) v, on tensors of [batch, heads, rows, dim] with any strides.

    `backend` is "auto" (the fastest verified path, which may be PyTorch's), "int8", "precise" (INT8 QK with 16-bit PV)
    or "pytorch". "int8" and "precise" raise `errors.Unsupported` with the reason when they cannot take the call.
    `kernel` forces "portable" or "hopper". `scratch_limit` is in bytes, 128 MiB by default. `return_lse` adds each
    row's log-sum-exp: natural log, float32, [batch, heads, rows].
    """
    call = checked_call(q, k, v, attn_mask, scale, is_causal, return_lse, scratch_limit)
    out, lse = _run(call, backend, kernel, may_fall_back=False)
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
) -> Tensor:
    """As `attention`, but a call that "int8" or "precise" cannot take goes to PyTorch, with a line in the log."""
    call = checked_call(q, k, v, attn_mask, scale, is_causal, False, scratch_limit)
    return _run(call, backend, kernel, may_fall_back=True)[0]


def _run(call: Call, backend: str, kernel: str | None, may_fall_back: bool) -> tuple[Tensor, Tensor | None]:
    check_choice(backend, kernel)
    route = compiled.dispatch if torch.compiler.is_compiling() else dispatch
    return route(call, backend, kernel, may_fall_back)
