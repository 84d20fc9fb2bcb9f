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


def _take(q: Any, k: Any, v: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return (q.take(), k.take(), v.take()) if isinstance(q, host.AttentionTensorContainer) else (q, k, v)


def _cuda_index(tensor: torch.Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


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
        exact = self._choice.quantises and self._stays_exact(q, attn_precision, options)
        if exact or self._choice.is_keel:
            backend = "pytorch" if exact else self._choice.backend
            arguments = (*_take(q, k, v), heads, mask, attn_precision, skip_reshape, skip_output_reshape)
            with nullcontext() if self._safe_mode else safety.unguarded():
                return adapter.attention(*arguments, keel_backend=backend, **options)
        options.update(
            mask=mask, attn_precision=attn_precision, skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape
        )
        return self._call_host(q, k, v, heads, options)

    container_function = __call__

    def _stays_exact(self, q: Any, attn_precision: torch.dtype | None, options: dict[str, Any]) -> bool:
        if self._exact and self._exact.cover(options.get("transformer_options") or {}):
            return True
        if self._choice.is_keel:  # Keel's own backends obey the model and safe mode by themselves.
            return False
        if adapter.needs_exact_scores(attn_precision, options):
            return True
        device = _cuda_index(_peek(q))
        return self._safe_mode and device is not None and safety.safe_mode_reason(device) is not None

    def _call_host(self, q: Any, k: Any, v: Any, heads: int, options: dict[str, Any]) -> Any:
        device, shape = _cuda_index(_peek(q)), _call_shape(_peek(q), _peek(k), heads)
        if self._choice.quantises:
            safety.note_foreign_int8(device, self._choice.label.removesuffix(" attention"), shape)
        else:
            gate.note_call(device, self._choice.backend, None, shape, 0, None)
        function = host.get_attention_function(self._choice.backend)
        options["_inside_attn_wrapper"] = True  # Or the host's function would call the override again.
        if getattr(function, "container_function", None) is None:  # One that has it frees its inputs early.
            q, k, v = _take(q, k, v)
        return function(q, k, v, heads, **options)
