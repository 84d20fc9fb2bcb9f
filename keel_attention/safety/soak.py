"""Holds one attention backend under sustained load and checks every result."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import attention
from ..errors import Unsupported
from . import gate

HEAD_SIZE = 128
CHECKED_ROWS = 32
ERROR_BOUND = 0.04  # Relative L2 against float64; the INT8 backends give under half of it on these inputs.


def _kitchen(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    try:
        from comfy_kitchen import int8_attention
    except ImportError as error:
        raise Unsupported(f"comfy-kitchen's INT8 attention is not installed ({error})") from None
    batch, heads, rows, dim = q.shape
    gate.note_foreign_int8(q.device.index, "comfy kitchen", (batch, heads, heads, rows, rows, dim))
    return int8_attention(q, k, v)


def _error(output: Tensor, q: Tensor, k: Tensor, v: Tensor) -> float:
    """Of the worst head, over rows from the first to the last."""
    rows = torch.linspace(0, q.shape[2] - 1, CHECKED_ROWS, dtype=torch.float64).long().to(q.device)
    errors = []
    for head in range(q.shape[1]):
        scores = q[0, head, rows].double() @ k[0, head].double().T * HEAD_SIZE**-0.5
        expected = scores.softmax(-1) @ v[0, head].double()
        errors.append((output[0, head, rows] - expected).norm() / expected.norm())
    return torch.stack(errors).max().item()


def soak(
    backend: str, seconds: float, rows: int, heads: int, device: str, progress: Callable[[float, int], None]
) -> dict[str, Any]:
    """The first result is compared with float64, and every later one with the first, bit for bit.

    A card in safe mode may be soaked, since that is how a remedy is tried. A kernel that failed its self-test may not.
    """
    run: Callable[..., Any] = _kitchen if backend == "kitchen" else functools.partial(attention, backend=backend)
    generator = torch.Generator(device).manual_seed(0)
    qkv = torch.randn(3, 1, rows, heads, HEAD_SIZE, dtype=torch.bfloat16, device=device, generator=generator)
    q, k, v = qkv.transpose(2, 3)
    with torch.inference_mode(), gate.unguarded(keep_self_test=True):
        first = run(q, k, v)
        error = _error(first, q, k, v)
        if not math.isfinite(error):
            return {"calls": 1, "seconds": 0.0, "error": None, "failure": "the result is not finite"}
        failure = None if error <= ERROR_BOUND else f"the result is off by {error:.1%}"
        calls, start = 1, time.monotonic()
        while not failure and time.monotonic() - start < seconds:
            calls += 1
            if not torch.equal(run(q, k, v), first):
                failure = f"call {calls} gave another result for the same input"
            progress(time.monotonic() - start, calls)
    return {"calls": calls, "seconds": time.monotonic() - start, "error": error, "failure": failure}
