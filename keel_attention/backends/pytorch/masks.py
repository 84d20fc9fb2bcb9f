"""PyTorch's attention on one piece of a call, with Keel's meaning for masks, scales and the log-sum-exp."""

import math

import torch
from torch import Tensor

from . import sdpa
from .forms import with_heads


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """Takes a 4-D mask or `causal`, not both."""
    if scale <= 0:  # Fused kernels take their maximum before scaling.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    if mask is None:
        return sdpa.attend(q, k, v, None, scale, causal)

    # PyTorch's kernels disagree on a row that sees no key.
    shown = visible(mask)
    blind = ~shown.any(-1, keepdim=True)
    if mask.dtype != torch.bool:
        mask = _in_dtype(mask, q.dtype)
    if mask.shape[3] != k.shape[2]:
        mask = mask.expand(-1, -1, -1, k.shape[2]).contiguous()
    if mask.shape[2] == 1:  # Such a row gives zeros if it sees all keys instead, since all their values are cleared.
        return sdpa.attend(q, *without_hidden_keys(k, v, shown), mask.masked_fill(blind, True), scale, False)
    out = sdpa.attend(q, k, v, mask, scale, False)
    return out.masked_fill(blind, 0) if out.requires_grad else out.masked_fill_(blind, 0)


def without_hidden_keys(k: Tensor, v: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
    """Copies with zeros for the keys that no query sees. Those may hold NaN, which a weight of zero does not remove."""
    if shown.shape[1] > k.shape[1]:
        k, v = with_heads(k, shown.shape[1]), with_heads(v, shown.shape[1])
    return torch.where(shown.mT, k, 0), torch.where(shown.mT, v, 0)


def log_sum_exp(q: Tensor, k: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Holds all the piece's scores at once, in float32."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    grouped = q.to(dtype).unflatten(1, (k.shape[1], -1))
    with torch.autocast("cpu" if q.is_meta else q.device.type, enabled=False):
        scores = (grouped.flatten(2, 3) @ k.to(dtype).mT).mul_(scale).view(*q.shape[:3], k.shape[2])
    if mask is not None:
        if mask.dtype != torch.bool:
            scores += mask
        scores.masked_fill_(~visible(mask), -math.inf)
    return scores.logsumexp(-1).float()


def with_causality(mask: Tensor | None, q: Tensor, k: Tensor, first_row: int) -> Tensor:
    """The mask that also hides later keys from queries numbered from `first_row`."""
    rows = torch.arange(first_row, first_row + q.shape[2], device=q.device)
    earlier = (torch.arange(k.shape[2], device=q.device) <= rows[:, None])[None, None]
    if mask is None:
        return earlier
    return mask & earlier if mask.dtype == torch.bool else mask.masked_fill(~earlier, -math.inf)


def visible(mask: Tensor) -> Tensor:
    """Which entries leave their key in sight. The twin of `mask_bias` in native/kernels/scheme.h."""
    if mask.dtype == torch.bool:
        return mask
    if mask.dtype == torch.float16:
        return ~((mask <= -65504) | (mask == -16376))
    return ~(mask <= -1e30)


def _in_dtype(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A row's biases matter only relative to each other, so they are centred before they lose bits."""
    if mask.dtype == dtype:
        return mask
    return (mask - mask.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)).to(dtype)
