"""Checks an attention call's arguments, before anything runs."""

import enum
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import overlap
from .sparsity import Sparse

BACKENDS = ("auto", "int8", "precise", "pytorch")
KERNEL_FAMILIES = ("portable", "hopper")
KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FLOAT32_MAX = 3.4e38


class Stage(enum.Enum):
    """A caller that holds the packed K and V runs a call in two halves. As in native/runtime/plan.h."""

    WHOLE = 0
    PACK = 1
    ATTEND = 2


class Options(NamedTuple):
    """The arguments that are not tensors, checked and with their defaults."""

    scale: float
    causal: bool
    return_lse: bool
    scratch_limit: int | None
    backend: str
    kernel: str | None
    may_fall_back: bool  # To PyTorch, from a backend that cannot take the call.
    sparse: Sparse | None
    stage: Stage = Stage.WHOLE


Given = tuple[Any, ...]  # What the caller gave for each of them but the stage, in that order.


def checked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, given: Given) -> tuple[Tensor | None, Options]:
    """The checked mask and options of a call that `forms.is_standard` accepts."""
    scale, causal, return_lse, limit, backend, kernel, may_fall_back, sparse = given
    batch, heads, queries, dim = q.shape
    keys = k.shape[2]
    if k.shape[3] != dim:
        raise ValueError(f"k must have q's head size, {dim}, not {k.shape[3]}")
    if v.shape[2] != keys:
        raise ValueError(f"v must have k's {keys} rows, not {v.shape[2]}")
    if dim == 0:
        raise ValueError("q and k must have a head size of at least 1")
    for name, flag in (("is_causal", causal), ("return_lse", return_lse)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be a bool, True or False, not {type(flag)}")
    mask = None if mask is None else checked_mask(mask, q, (batch, heads, queries, keys))
    scale = dim**-0.5 if scale is None else _checked_scale(scale)
    limit = None if limit is None else _checked_limit(limit)
    _check_choice(backend, kernel)
    if sparse is not None and not isinstance(sparse, Sparse):
        raise TypeError(f"sparse must be a keel_attention.Sparse or None, not {type(sparse).__name__}")
    return mask, Options(scale, causal, return_lse, limit, backend, kernel, may_fall_back or backend == "auto", sparse)


def needs_gradients(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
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


def _check_choice(backend: str, kernel: str | None) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
    if kernel is None:
        return
    if not isinstance(kernel, str) or kernel.partition("_")[0] not in KERNEL_FAMILIES:
        raise ValueError(f"kernel must be None, one of {KERNEL_FAMILIES} or a kernel's full name, not {kernel!r}")
    if backend == "pytorch":
        raise ValueError("kernel must be None with backend='pytorch', which runs none of Keel's kernels")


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


def _checked_scale(scale: float) -> float:
    if isinstance(scale, bool) or not isinstance(scale, (float, int, numbers.Real)):
        raise TypeError(f"scale must be a number or None, not {type(scale).__name__}")
    if not -_FLOAT32_MAX <= scale <= _FLOAT32_MAX:
        raise ValueError(f"scale must be finite in float32, not {scale}")
    return float(scale)


def _checked_limit(limit: int) -> int:
    if isinstance(limit, bool) or not isinstance(limit, (int, numbers.Integral)):
        raise TypeError(f"scratch_limit must be a whole number of bytes or None, not {type(limit).__name__}")
    if limit < 0:
        raise ValueError(f"scratch_limit must not be negative, but is {limit}")
    return min(int(limit), 1 << 62)
