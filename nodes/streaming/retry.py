"""Gets back the memory that earlier pieces have freed.

Under ComfyUI's default allocator, cudaMallocAsync, freed memory serves a tensor of another size, or the weights, only
once the GPU has come to that point. The host runs ahead of it, and that allocator neither waits nor tries again.
"""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import comfy.model_management
import torch

from keel_attention import errors

from ..host import compiler

_LARGE_BYTES = 1 << 30
Result = TypeVar("Result")


def synchronise(x: torch.Tensor) -> None:
    """Waits for the GPU if the stream `x` is so large that the wait costs nothing beside a block."""
    if x.is_cuda and x.nbytes >= _LARGE_BYTES and not compiler.is_planning():  # A plan reuses its memory at once.
        torch.cuda.current_stream(x.device).synchronize()


def _was_fetching_a_weight(error: BaseException) -> bool:
    """The host does not undo that, so the layer might go on with a stale weight, or without its LoRA."""
    return any(frame.f_code.co_name == "cast_bias_weight" for frame, _ in traceback.walk_tb(error.__traceback__))


def retried(piece: Callable[..., Result], *arguments: Any) -> Result:
    """Runs a piece that changes nothing, and once more after emptying the allocator if it ran out of memory."""
    try:
        return piece(*arguments)
    except Exception as error:  # Until this block ends, the error holds the piece's tensors.
        if _was_fetching_a_weight(error) or not errors.may_retry(error):
            raise
    comfy.model_management.soft_empty_cache()
    return piece(*arguments)
