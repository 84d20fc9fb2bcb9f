"""Attention as one opaque operator, torch.ops.keel.attention, for torch.compile."""

import torch
from torch import Tensor

from . import dispatch, fallback
from .arguments import Call, Result, checked_call
from .errors import Unsupported
from .int8 import NEEDS_GRADIENTS


@torch.library.custom_op("keel::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    return_lse: bool,
    scratch_limit: int,
    backend: str,
    kernel: str | None,
    may_fall_back: bool,
) -> tuple[Tensor, Tensor]:
    call = checked_call(q, k, v, mask, scale, causal, return_lse, scratch_limit)
    out, lse = dispatch.runner(call, backend, kernel, may_fall_back)(q, k, v, call.mask)
    # The compiler relies on the promised strides, and PyTorch's kernels choose their own.
    if out.stride() != call.output_strides():
        out = call.new_output().copy_(out)
    return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse


@_attention.register_fake
def _(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool, return_lse: bool, *_: object
) -> tuple[Tensor, Tensor]:
    call = checked_call(q, k, v, None, None, causal, return_lse, None)
    return call.new_output(), call.new_lse() if return_lse else q.new_empty(0, dtype=torch.float32)


def traced(call: Call, backend: str, kernel: str | None, may_fall_back: bool) -> Result:
    """What torch.compile traces in place of a runner."""
    if call.needs_gradients():
        if backend in ("int8", "precise") and not may_fall_back:
            raise Unsupported(NEEDS_GRADIENTS)
        return fallback.in_one_piece(call)
    out, lse = _attention(
        call.q,
        call.k,
        call.v,
        call.mask,
        call.scale,
        call.causal,
        call.return_lse,
        call.scratch_limit,
        backend,
        kernel,
        may_fall_back,
    )
    return out, lse if call.return_lse else None
