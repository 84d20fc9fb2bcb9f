"""Sends each of a model's attention calls to the chosen backend, within the user's and safe mode's limits."""

from contextlib import nullcontext
from typing import Any

import torch
from comfy.ldm.modules import attention as host

from keel_attention import safety
from keel_attention.safety import gate

from . import adapter
from .choices import Choice
from .exact import ExactParts


def _peek(value: Any) -> torch.Tensor:
    tensor: torch.Tensor = value.peek() if isinstance(value, host.AttentionTensorContainer) else value
    return tensor


def _take(inputs: tuple[Any, ...]) -> list[torch.Tensor]:
    return [value.take() if isinstance(value, host.AttentionTensorContainer) else value for value in inputs]


def _cuda_index(tensor: torch.Tensor) -> int | None:
    return tensor.device.index if tensor.is_cuda else None


def _call_shape(q: torch.Tensor, k: torch.Tensor, heads: int) -> tuple[int, ...]:
    """(batch, heads, key heads, queries, keys, dim) in either of ComfyUI's layouts."""
    if q.ndim == 4:
        batch, _, queries, dim = q.shape
        return batch, heads, k.shape[1], queries, k.shape[2], dim
    batch, queries, channels = q.shape
    dim = channels // heads
    return batch, heads, k.shape[2:].numel() // dim, queries, k.shape[1], dim


class Override:
    """An attention function in ComfyUI's convention. It takes q, k and v as tensors or as containers."""

    def __init__(self, choice: Choice, safe_mode: bool, exact: ExactParts | None = None) -> None:
        self._choice = choice
        self._safe_mode = safe_mode
        self._exact = exact

    # A compiled model calls this eagerly, because Cancel, safe mode and the recorder must see every call.
    @torch.compiler.disable
    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        heads: int,
        mask: torch.Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **options: Any,
    ) -> torch.Tensor:
        device = _cuda_index(_peek(q))
        exact = self._choice.quantises and self._stays_exact(device, attn_precision, options)
        options.update(
            mask=mask, attn_precision=attn_precision, skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape
        )
        if not exact and not self._choice.is_keel:
            return self._call_host(device, (q, k, v), heads, options)
        q, k, v = _take((q, k, v))
        with nullcontext() if self._safe_mode else safety.unguarded():
            backend = "pytorch" if exact else self._choice.backend
            return adapter.attention(q, k, v, heads, keel_backend=backend, **options)

    container_function = __call__

    def _stays_exact(self, device: int | None, attn_precision: torch.dtype | None, options: dict[str, Any]) -> bool:
        if self._exact and self._exact.cover(options.get("transformer_options") or {}):
            return True
        if adapter.needs_exact_scores(attn_precision, options):
            return True
        # Keel's own kernels obey safe mode by themselves.
        guarded = self._safe_mode and not self._choice.is_keel
        return guarded and device is not None and safety.safe_mode_reason(device) is not None

    def _call_host(self, device: int | None, inputs: tuple[Any, ...], heads: int, options: dict[str, Any]) -> Any:
        shape = _call_shape(_peek(inputs[0]), _peek(inputs[1]), heads)
        if self._choice.quantises:
            safety.note_foreign_int8(device, self._choice.label.removesuffix(" attention"), shape)
        else:
            gate.note_call(device, self._choice.backend, None, shape, 0, None)
        function = host.get_attention_function(self._choice.backend)
        options["_inside_attn_wrapper"] = True  # Or the host's function would call the override again.
        frees_inputs_early = getattr(function, "container_function", None) is not None
        return function(*(inputs if frees_inputs_early else _take(inputs)), heads, **options)
