"""ComfyUI's model compiler, which records a step's allocations as a plan and serves them itself. 0.33 has none.

One refused allocation fails the plan for good. ComfyUI aborts it once the sampler's error has reached the executor,
and freeing one of its tensors before that ends the process.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import comfy.model_prefetch as host
import torch

ADDRESS_BYTES = 64 << 30


def is_enabled(device: torch.device) -> bool:
    return hasattr(host, "malloc_graph_enabled") and bool(host.malloc_graph_enabled(device))


def _plan() -> Any:
    return getattr(host, "MALLOC_GRAPHS", {}).get(threading.get_ident())


def is_planning() -> bool:
    """Whether a plan may own tensors of this thread's."""
    return _plan() is not None if hasattr(host, "MALLOC_GRAPHS") else hasattr(host, "malloc_graph_begin")


def planned_bytes() -> int | None:
    """What the plan holds of the card, which PyTorch's figures leave out. None if ComfyUI does not say."""
    return getattr(_plan(), "physical_bytes", None) if is_planning() else 0


def paused() -> AbstractContextManager[Any]:
    """For allocations that a step does not repeat."""
    pause: Any = getattr(host, "pause_malloc_graph", nullcontext)
    return pause()


@contextmanager
def outliving_errors(value: object) -> Iterator[None]:
    """Lets an error keep `value` alive, as its traceback keeps the locals of ordinary functions."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault("keel_kept", []).append(value)
        raise
