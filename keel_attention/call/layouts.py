"""A checked call, described without its tensors."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .arguments import needs_gradients
from .options import Options
from .sparsity import BlockMask, Ranges, Sparse, Sparsity

Result = tuple[Tensor, Tensor | None]  # The output, and the log-sum-exp if the call asks for it.


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def last_offset(self) -> int:
        return sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """All that decides a call's route. It holds no tensor, so it can be kept."""

    options: Options
    scale: float
    exact_rows: Ranges | None  # None without a `Sparse`.
    block_size: int  # 0 without a `BlockMask`.
    device: torch.device
    gpu: int | None  # The CUDA device's index, for the planner, the safety gate and the record.
    shape: Shape
    q: Layout
    k: Layout
    v: Layout
    mask: Layout | None
    output: Layout  # Of a new one.
    output_like_q: bool  # Then `empty_like` makes one, in less host time.
    aligned: bool  # Whether q, k and v all start at multiples of 16 bytes.
    needs_gradients: bool

    def mask_shape(self) -> tuple[int, ...]:
        """Its batch, heads and queries, or zeros."""
        return (0, 0, 0) if self.mask is None else self.mask.shape[:3]


def describe(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, sparse: Sparsity | None) -> Call:
    """Takes a checked mask and checked options."""
    batch, heads, queries, dim = q.shape
    return Call(
        options=options,
        scale=options.scale_for(dim),
        exact_rows=sparse.exact_rows if isinstance(sparse, Sparse) else None,
        block_size=sparse.size if isinstance(sparse, BlockMask) else 0,
        device=q.device,
        gpu=gpu_index(q),
        shape=Shape(batch, heads, k.shape[1], queries, k.shape[2], dim),
        q=Layout.of(q),
        k=Layout.of(k),
        v=Layout.of(v),
        mask=None if mask is None else Layout.of(mask),
        output=output_layout(q, v),
        output_like_q=output_layout(q, v) == Layout.of(q),
        aligned=(q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16 == 0,
        needs_gradients=needs_gradients(q, k, v, mask),
    )


def gpu_index(tensor: Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


def output_layout(q: Tensor, v: Tensor) -> Layout:
    """[batch, heads, queries, dim] over [batch, queries, heads, dim] storage, which models reshape for free."""
    (batch, heads, queries, _), dim = q.shape, v.shape[3]
    return Layout((batch, heads, queries, dim), (queries * heads * dim, dim, heads * dim, 1), q.dtype)


def new_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=torch.float32)
