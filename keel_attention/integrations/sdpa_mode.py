"""Sends other code's `scaled_dot_product_attention` calls to Keel."""

import inspect
import logging
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..api import attend
from ..backends.pytorch import masks, sdpa
from ..call import arguments, forms
from ..call.options import Options, checked_options
from ..call.sparsity import Sparse
from ..log import log_once

_SDPA = torch._C._nn.scaled_dot_product_attention


def replace_sdpa(
    *, backend: str = "auto", sparse: Sparse | None = None, kernel: str | None = None, scratch_limit: int | None = None
) -> TorchFunctionMode:
    """A context in which this thread's `scaled_dot_product_attention` calls go to `attend`, with these options.

    A call that Keel cannot take stays on PyTorch, with a warning in the log. The innermost context decides.
    """
    return SdpaMode(backend, sparse, kernel, scratch_limit)


@torch.compiler.assume_constant_result  # So torch.compile runs it while tracing, and does not break the graph.
def warn_once(message: str) -> None:
    log_once(logging.WARNING, message)


class SdpaMode(TorchFunctionMode):
    def __init__(self, backend: str, sparse: Sparse | None, kernel: str | None, scratch_limit: int | None) -> None:
        super().__init__()
        # A bad option raises here, and not deep in a model.
        checked_options(Options(scratch_limit=scratch_limit, backend=backend, kernel=kernel), sparse)
        self.backend, self.sparse, self.kernel, self.scratch_limit = backend, sparse, kernel, scratch_limit
        self._multi_head_attention = _multi_head_attention_on(self.attend)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is _SDPA and (is_compiling() or not _keel_is_calling()):
            func = self.attend
        elif func is functional.multi_head_attention_forward:
            func = self._multi_head_attention
        elif func is Tensor.unflatten:  # Before torch 2.11, torch.compile cannot trace the method under a mode.
            func = torch.unflatten
        return func(*args, **(kwargs or {}))

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if reason := _why_declined(query, key, value, attn_mask, dropout_p, enable_gqa):
            warn_once(f"Keel leaves some calls to PyTorch's attention: {reason}")
            return _SDPA(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if isinstance(attn_mask, Tensor) and attn_mask.is_floating_point() and not forms.is_causal_bias(attn_mask):
            query, attn_mask = _with_filled_rows_open(query, attn_mask)
        return attend(
            query,
            key,
            value,
            scale=float(scale) if isinstance(scale, Tensor) else scale,
            attn_mask=attn_mask,
            is_causal=is_causal,
            backend=self.backend,
            kernel=self.kernel,
            scratch_limit=self.scratch_limit,
            sparse=self.sparse_for(query, key),
        )

    def sparse_for(self, q: Tensor, k: Tensor) -> Sparse | None:
        return self.sparse


def _why_declined(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, grouped: bool) -> str | None:
    if dropout:
        return "they use dropout"
    if any(type(x) not in (Tensor, torch.nn.Parameter) or x.is_nested or x.layout != torch.strided for x in (q, k, v)):
        return "their tensors are nested, sparse or of a subclass"
    if torch._C._are_functorch_transforms_active():
        return "they run under a torch.func transform"
    # Not even on Keel's PyTorch path: checkpointing repeats a call outside the context, and must save the same tensors.
    if arguments.needs_gradients(q, k, v, mask):
        return "they need gradients, and INT8 attention has no backward pass"
    heads = [x.shape[-3] for x in (q, k, v) if x.ndim > 2 and x.shape[-3] != 1]
    if not grouped and any(count != heads[0] for count in heads):
        return "their heads differ without enable_gqa"  # PyTorch raises.
    return None


def _with_filled_rows_open(q: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Keel gives zeros for a row that a finite fill value covers wholly, where PyTorch attends.

    PyTorch adds the fill to the scores in float32. They survive float16's, and beside a larger one they are all equal.
    """
    if mask.numel() == 0:
        return q, mask
    mask = arguments.checked_mask(mask, q, mask.shape)  # Without the axes that it is expanded over.
    largest = mask.amax(-1, keepdim=True)
    filled = largest.isfinite() & ~masks.visible(largest)
    return q if mask.dtype == torch.float16 else q.where(~filled, 0), mask - largest.where(filled, 0)


def _keel_is_calling() -> bool:
    """Keel's own PyTorch path must reach PyTorch, from an inner context or from a direct call of `attention`."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is not sdpa.__dict__:
        frame = frame.f_back
    return frame is not None


def _multi_head_attention_on(attend: Callable[..., Tensor]) -> Callable[..., Any]:
    """What `nn.MultiheadAttention` runs, with `attend` in it.

    A mode is handed that function whole and is off while it runs, so it never sees the attention inside.
    """
    original = functional.multi_head_attention_forward
    names = {**original.__globals__, "scaled_dot_product_attention": attend}
    copy = names[original.__name__] = FunctionType(original.__code__, names, argdefs=original.__defaults__)
    return copy
