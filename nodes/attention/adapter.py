"""ComfyUI's calling convention for attention, and its translation into `keel_attention`'s."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.model_management
import torch
from comfy.ldm.modules.attention import AttentionTensorContainer
from torch import Tensor

import keel_attention
from keel_attention.call.layouts import Shape

# The arguments that may follow `heads` by position.
_DEFAULTS: dict[str, Any] = {"mask": None, "attn_precision": None, "skip_reshape": False, "skip_output_reshape": False}


def gpu_of(tensor: Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


def call_shape(q: Tensor, k: Tensor, heads: int) -> Shape:
    """In either of ComfyUI's layouts."""
    if q.ndim == 4:
        batch, _, queries, dim = q.shape
        return Shape(batch, heads, k.shape[1], queries, k.shape[2], dim)
    batch, queries, channels = q.shape
    dim = channels // heads
    return Shape(batch, heads, k.shape[2:].numel() // dim, queries, k.shape[1], dim)


def _by_head(tensor: Tensor, dim: int) -> Tensor:
    """[batch, heads, rows, dim] from [batch, rows, heads * dim], or from the [batch, rows, heads, dim] of SD3's v."""
    batch, rows, *channels = tensor.shape
    return tensor.reshape(batch, rows, math.prod(channels) // dim, dim).transpose(1, 2)


class Operands(NamedTuple):
    """As `keel_attention` takes them."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: float | None

    def attend(self, backend: str, sparse: Any = None) -> Tensor:
        q, k, v, mask, scale = self
        with keel_attention.cancellable(comfy.model_management.throw_exception_if_processing_interrupted):
            return keel_attention.attend(q, k, v, backend=backend, scale=scale, attn_mask=mask, sparse=sparse)


class Call:
    """The arguments of one of ComfyUI's attention calls. Its q, k and v are tensors, or containers of them."""

    def __init__(self, q: Any, k: Any, v: Any, heads: int, *rest: Any, **options: Any) -> None:
        self._inputs, self._in_containers = (q, k, v), isinstance(q, AttentionTensorContainer)
        self._options = options = _DEFAULTS | dict(zip(_DEFAULTS, rest, strict=False)) | options
        mask = options["mask"]
        q, k = (q.peek(), k.peek()) if self._in_containers else (q, k)
        self.shape, self.device, self.gpu = call_shape(q, k, heads), q.device, gpu_of(q)
        self.transformer_options: dict[str, Any] = options.get("transformer_options") or {}
        self.has_mask = mask is not None
        self.has_query_mask = mask is not None and mask.ndim > 1 and mask.shape[-2] > 1
        self.needs_float32 = options["attn_precision"] == torch.float32
        self.refuses_low_precision = options.get("low_precision_attention") is False

    def _take(self) -> tuple[Tensor, ...]:
        return tuple(each.take() for each in self._inputs) if self._in_containers else self._inputs

    def take_operands(self) -> Operands:
        (q, k, v), mask = self._take(), self._options["mask"]
        if not self._options["skip_reshape"]:
            q, k, v = (_by_head(tensor, self.shape.dim) for tensor in (q, k, v))
        if k.shape[0] == 1 < q.shape[0]:
            k, v = (tensor.expand(q.shape[0], -1, -1, -1) for tensor in (k, v))
        if mask is not None and mask.ndim == 3:
            mask = mask.unsqueeze(1)  # ComfyUI's first axis is the batch, where broadcasting would make it the heads.
        return Operands(q, k, v, mask, self._options.get("scale"))

    def in_requested_layout(self, output: Tensor) -> Tensor:
        return output if self._options["skip_output_reshape"] else output.transpose(1, 2).flatten(2)

    def pass_to(self, function: Callable[..., Tensor]) -> Tensor:
        """Run one of ComfyUI's attention functions. One that takes containers frees its inputs early."""
        inputs = self._inputs if getattr(function, "container_function", None) else self._take()
        # Without the mark, the function would call the override again.
        return function(*inputs, self.shape.heads, **self._options | {"_inside_attn_wrapper": True})
