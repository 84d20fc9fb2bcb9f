"""PyTorch's attention on one piece of a call, with Keel's meaning for masks, scales and the log-sum-exp.

A new tensor gets a name before the next is made, so that the traceback of a refused allocation holds it: see
`errors.forbid_retries_while`.
"""

import math

import torch
from torch import Tensor

from ...call.forms import with_heads
from ...call.sparsity import BlockMask
from . import sdpa


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """Takes a 4-D mask or `causal`, not both."""
    if scale <= 0:  # Fused kernels take their maximum before scaling.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    if mask is None:
        return sdpa.attend(q, k, v, None, scale, causal)

    # PyTorch's kernels disagree on a row that sees no key.
    shown = visible(mask)
    blind = shown.any(-1, keepdim=True).logical_not_()
    if mask.dtype != torch.bool:
        mask = _in_dtype(mask, q.dtype)
    if mask.shape[3] != k.shape[2]:
        mask = mask.expand(-1, -1, -1, k.shape[2]).contiguous()
    if mask.shape[2] == 1:  # Such a row gives zeros if it sees all keys instead, since all their values are cleared.
        k, v = without_hidden_keys(k, v, shown)
        return sdpa.attend(q, k, v, mask.masked_fill(blind, True), scale, False)
    out = sdpa.attend(q, k, v, mask, scale, False)
    return out.masked_fill(blind, 0) if out.requires_grad else out.masked_fill_(blind, 0)


def without_hidden_keys(k: Tensor, v: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
    """Copies with zeros for the keys that no query sees. Those may hold NaN, which a weight of zero does not remove."""
    if shown.shape[1] > k.shape[1]:
        k = with_heads(k, shown.shape[1])
        v = with_heads(v, shown.shape[1])
    zero = k.new_zeros(())
    k = torch.where(shown.mT, k, zero)
    return k, torch.where(shown.mT, v, zero)


def log_sum_exp(q: Tensor, k: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Holds all the piece's scores at once, in float32."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    grouped = q.to(dtype).reshape(*k.shape[:2], -1, q.shape[3])
    k = k.to(dtype)
    with torch.autocast("cpu" if q.is_meta else q.device.type, enabled=False):
        scores = (grouped @ k.mT).mul_(scale).view(*q.shape[:3], k.shape[2])
    if mask is not None:
        if mask.dtype != torch.bool:
            scores += mask
        shown = visible(mask)
        hidden = ~shown
        scores.masked_fill_(hidden, -math.inf)
    return scores.logsumexp(-1).float()


def earlier_keys(q: Tensor, k: Tensor, first_row: int) -> Tensor:
    """What causal queries see, numbered from `first_row`."""
    rows = torch.arange(first_row, first_row + q.shape[2], device=q.device)
    columns = torch.arange(k.shape[2], device=q.device)
    return (columns <= rows[:, None])[None, None]


def kept_keys(blocks: BlockMask, q: Tensor, k: Tensor, first_row: int) -> Tensor:
    """What those queries see under a block mask."""
    rows = torch.arange(first_row, first_row + q.shape[2], device=q.device)
    keep = blocks.keep[:, :, rows // blocks.size]
    return keep[..., None].expand(*keep.shape, blocks.size).flatten(3)[..., : k.shape[2]]


def within(mask: Tensor | None, shown: Tensor) -> Tensor:
    """The mask that also hides what `shown` does."""
    if mask is None:
        return shown
    return mask & shown if mask.dtype == torch.bool else torch.where(shown, mask, -math.inf)


def visible(mask: Tensor) -> Tensor:
    """Which entries leave their key in sight. The twin of `mask_bias` in native/kernels/scheme.h."""
    if mask.dtype == torch.bool:
        return mask
    hidden = mask <= (-65504 if mask.dtype == torch.float16 else -1e30)
    if mask.dtype == torch.float16:
        hidden |= mask == -16376
    return hidden.logical_not_()


def _in_dtype(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A row's biases matter only relative to each other, so they are centred before they lose bits."""
    if mask.dtype == dtype:
        return mask
    largest = mask.detach().amax(-1, keepdim=True).nan_to_num_(neginf=0)
    mask = mask - largest
    return mask.to(dtype)
