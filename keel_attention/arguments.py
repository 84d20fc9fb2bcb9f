"""Checks an attention call's arguments, before anything runs."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

BACKENDS = ("auto", "int8", "precise", "pytorch")
KERNEL_FAMILIES = ("portable", "hopper")
KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
DEFAULT_SCRATCH_LIMIT = 128 << 20
_FLOAT32_MAX = 3.4e38


@dataclass(slots=True)
class Call:
    """A valid call. Its mask is 4-D, and of size one wherever it broadcasts."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: float
    causal: bool
    return_lse: bool
    scratch_limit: int
    shape: tuple[int, int, int, int, int, int]  # batch, heads, key heads, queries, keys, head size

    def maker(self) -> Callable[[Tensor, Tensor, Tensor, Tensor | None], "Call"]:
        """Makes calls like this one from other tensors, and holds none of these."""
        rest = (self.scale, self.causal, self.return_lse, self.scratch_limit, self.shape)
        return lambda q, k, v, mask: Call(q, k, v, mask, *rest)

    def mask_shape(self) -> tuple[int, ...]:
        """Its batch, heads and queries, or zeros."""
        return (0, 0, 0) if self.mask is None else tuple(self.mask.shape[:3])

    def device_index(self) -> int | None:
        """None unless the tensors are on a GPU."""
        return self.q.get_device() if self.q.is_cuda else None

    def output_shape(self) -> tuple[int, int, int, int]:
        batch, heads, _, queries, _, _ = self.shape
        return batch, heads, queries, self.v.shape[3]

    def output_strides(self) -> tuple[int, int, int, int]:
        """[batch, heads, queries, dim] over [batch, queries, heads, dim] storage, which models reshape for free."""
        _, heads, queries, dim = self.output_shape()
        return queries * heads * dim, dim, heads * dim, 1

    def new_output(self) -> Tensor:
        return self.q.new_empty_strided(self.output_shape(), self.output_strides())

    def new_lse(self) -> Tensor:
        return self.q.new_empty(self.q.shape[:3], dtype=torch.float32)

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and (
            self.q.requires_grad
            or self.k.requires_grad
            or self.v.requires_grad
            or (self.mask is not None and self.mask.requires_grad)
        )


Result = tuple[Tensor, Tensor | None]  # The output, and the log-sum-exp if the call asks for it.
# Runs any q, k, v and checked mask that are laid out like those of the Call that it was made for. It holds no tensor.
Runner = Callable[[Tensor, Tensor, Tensor, Tensor | None], Result]


def checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    return_lse: bool,
    scratch_limit: int | None,
) -> Call:
    _check_tensor("q", q, q)
    _check_tensor("k", k, q)
    _check_tensor("v", v, q)
    batch, heads, queries, dim = q.shape
    key_batch, key_heads, keys, key_dim = k.shape
    if key_batch != batch or key_dim != dim:
        raise ValueError(f"k must have q's batch and head size, but q is {list(q.shape)} and k is {list(k.shape)}")
    if v.shape[:3] != (batch, key_heads, keys):
        raise ValueError(f"v must have k's batch, heads and rows, but k is {list(k.shape)} and v is {list(v.shape)}")
    if dim == 0:
        raise ValueError("q and k must have a head size of at least 1")
    if heads != key_heads and (key_heads == 0 or heads % key_heads):
        raise ValueError(f"q's {heads} heads must be a multiple of k's {key_heads}")
    for name, flag in (("is_causal", causal), ("return_lse", return_lse)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be a bool, not {type(flag).__name__}")
    return Call(
        q,
        k,
        v,
        None if mask is None else _checked_mask(mask, q, (batch, heads, queries, keys)),
        dim**-0.5 if scale is None else _checked_scale(scale),
        causal,
        return_lse,
        DEFAULT_SCRATCH_LIMIT if scratch_limit is None else _checked_limit(scratch_limit),
        (batch, heads, key_heads, queries, keys, dim),
    )


def check_choice(backend: str, kernel: str | None) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
    if kernel is None:
        return
    if not isinstance(kernel, str) or kernel.partition("_")[0] not in KERNEL_FAMILIES:
        raise ValueError(f"kernel must be None, one of {KERNEL_FAMILIES} or a kernel's full name, not {kernel!r}")
    if backend == "pytorch":
        raise ValueError("kernel must be None with backend='pytorch', which runs none of Keel's kernels")


def _check_tensor(name: str, tensor: Tensor, q: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if tensor.ndim != 4:
        raise ValueError(f"{name} must be [batch, heads, rows, dim], not {list(tensor.shape)}")
    if tensor.dtype not in KERNEL_DTYPES and tensor.dtype != torch.float64:
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, not {tensor.dtype}")
    if tensor is not q and tensor.device != q.device:
        raise ValueError(f"{name} must be on q's device, {q.device}, not on {tensor.device}")


def _checked_mask(mask: Tensor, q: Tensor, scores: tuple[int, int, int, int]) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask must be a torch.Tensor or None, not {type(mask).__name__}")
    if mask.dtype not in (torch.bool, *KERNEL_DTYPES, torch.float64) or mask.layout != torch.strided:
        raise TypeError(f"attn_mask must be a dense boolean or floating-point tensor, not {mask.dtype}, {mask.layout}")
    if mask.device != q.device:
        raise ValueError(f"attn_mask must be on q's device, {q.device}, not on {mask.device}")
    sizes = (1,) * (4 - mask.ndim) + tuple(mask.shape)
    if mask.ndim > 4 or any(size not in (1, full) for size, full in zip(sizes, scores, strict=True)):
        raise ValueError(f"attn_mask must broadcast to {list(scores)}, but is {list(mask.shape)}")
    mask = mask[(None,) * (4 - mask.ndim)]
    for axis in range(4):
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
