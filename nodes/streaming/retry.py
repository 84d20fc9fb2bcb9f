"""Gets back the memory that earlier pieces have freed.

Under ComfyUI's default allocator, cudaMallocAsync, freed memory serves a tensor of another size, or the weights, only
once the GPU has come to that point. The host runs ahead of it, and that allocator neither waits nor tries again.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import comfy.model_management
import torch

_LARGE_BYTES = 1 << 30
Result = TypeVar("Result")


def catch_up(x: torch.Tensor) -> None:
    """Waits for the GPU if the stream `x` is so large that the wait costs nothing beside a block."""
    if x.is_cuda and x.nbytes >= _LARGE_BYTES:
        torch.cuda.current_stream(x.device).synchronize()


def retried(piece: Callable[..., Result], *arguments: Any) -> Result:
    """Runs a piece that changes nothing, and once more after emptying the allocator if it ran out of memory."""
    try:
        return piece(*arguments)
    except torch.OutOfMemoryError:
        pass  # Until this block ends, the error holds the piece's tensors.
    comfy.model_management.soft_empty_cache()
    return piece(*arguments)
