"""Checks an attention call's tensors, before anything runs."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import overlap

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def checked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor | None:
    """Checks the sizes of a call that `forms.is_standard` accepts, and returns its `checked_mask`."""
    dim, keys = q.shape[3], k.shape[2]
    if k.shape[3] != dim:
        raise ValueError(f"k must have q's head size, {dim}, not {k.shape[3]}")
    if v.shape[2] != keys:
        raise ValueError(f"v must have k's {keys} rows, not {v.shape[2]}")
    if dim == 0:
        raise ValueError("q and k must have a head size of at least 1")
    return None if mask is None else checked_mask(mask, q, (*q.shape[:3], keys))


def needs_gradients(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """In either direction: a tangent of forward-mode differentiation counts."""
    if forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in (q, k, v, mask)
    ):
        return True
    wanted = q.requires_grad or k.requires_grad or v.requires_grad or (mask is not None and mask.requires_grad)
    return wanted and torch.is_grad_enabled()


def check_out(out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    """All that can be told without addresses, which torch.compile does not have while it traces."""
    check_tensor("out", out, q)
    if out.dtype != q.dtype:
        raise TypeError(f"out must have q's dtype, {q.dtype}, not {out.dtype}")
    if out.shape != (*q.shape[:3], v.shape[3]):
        raise ValueError(f"out must be {[*q.shape[:3], v.shape[3]]}, not {list(out.shape)}")
    if out.stride(3) != 1 and out.shape[3] > 1 and out.numel() > 0:
        raise ValueError(f"out must have a last stride of 1, but its strides are {out.stride()}")
    if needs_gradients(q, k, v, mask) or (out.requires_grad and torch.is_grad_enabled()):
        raise ValueError("out cannot be given in a call that needs gradients")


def check_out_memory(out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    """`out` may be `q` itself, since each row of q is read before that row of the output is written."""
    if overlap.within(out):
        raise ValueError(f"out must not overlap itself, but it is {list(out.shape)} with strides {out.stride()}")
    for name, tensor in (("k", k), ("v", v), ("attn_mask", mask)):
        if tensor is not None and overlap.between(out, tensor):
            raise ValueError(f"out must not overlap {name}")
    if overlap.between(out, q) and not overlap.same_view(out, q):
        raise ValueError("out must be the same view as q, or not overlap it")


def check_tensor(name: str, tensor: Tensor, q: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if tensor.ndim < 2:
        raise ValueError(f"{name} must be [..., rows, dim], not {list(tensor.shape)}")
    if tensor.dtype not in KERNEL_DTYPES and tensor.dtype != torch.float64:
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, not {tensor.dtype}")
    if tensor is not q and tensor.device != q.device:
        raise ValueError(f"{name} must be on q's device, {q.device}, not on {tensor.device}")


def checked_mask(mask: Tensor, q: Tensor, scores: tuple[int, ...]) -> Tensor:
    """A view with an axis for each of `scores`, of size one wherever it broadcasts."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask must be a torch.Tensor or None, not {type(mask).__name__}")
    if mask.dtype not in (torch.bool, *KERNEL_DTYPES, torch.float64) or mask.layout != torch.strided:
        raise TypeError(f"attn_mask must be a dense boolean or floating-point tensor, not {mask.dtype}, {mask.layout}")
    if mask.device != q.device:
        raise ValueError(f"attn_mask must be on q's device, {q.device}, not on {mask.device}")
    sizes = (1,) * (len(scores) - mask.ndim) + tuple(mask.shape)
    if mask.ndim > len(scores) or any(size not in (1, full) for size, full in zip(sizes, scores, strict=True)):
        raise ValueError(f"attn_mask must broadcast to {list(scores)}, but is {list(mask.shape)}")
    mask = mask[(None,) * (len(scores) - mask.ndim)]
    for axis in range(len(scores)):
        if mask.stride(axis) == 0 and sizes[axis] > 1 and not mask.requires_grad:
            mask = mask.narrow(axis, 0, 1)
    return mask
