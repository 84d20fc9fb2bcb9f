"""Holds an attention function under sustained load and checks every result, for `keel soak` and the stress node."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import attention
from ..bench.inputs import reference
from ..errors import Unsupported
from ..safety import gate

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # Each is [batch, heads, rows, channels].

HEAD_SIZE = 128
CHECKED_ROWS = 32
ERROR_BOUND = 0.1  # On any one row. Rounding to INT8 or FP8 stays well under it, and a broken kernel gives about 1.


class Result(NamedTuple):
    calls: int
    seconds: float
    error: float | None  # Of the worst checked row, unless that is not finite.
    failure: str | None


def _kitchen(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    try:
        from comfy_kitchen import int8_attention
    except ImportError as error:
        raise Unsupported(f"comfy-kitchen's INT8 attention is not installed ({error})") from None
    batch, heads, rows, dim = q.shape
    gate.note_foreign_int8(q.device.index, "comfy kitchen", (batch, heads, heads, rows, rows, dim))
    return int8_attention(q, k, v)


def backend(name: str) -> Attention:
    return _kitchen if name == "kitchen" else lambda q, k, v: attention(q, k, v, backend=name)


def _inputs(heads: int, queries: int, keys: int, device: torch.device | str) -> tuple[Tensor, Tensor, Tensor]:
    """Each key's value is the next key, which halves the memory of a long call."""
    generator = torch.Generator(device).manual_seed(0)
    q, kv = (
        torch.randn(1, rows, heads, HEAD_SIZE, generator=generator, device=device, dtype=torch.bfloat16).transpose(1, 2)
        for rows in (queries, keys + 1)
    )
    k, v = kv[:, :, :-1], kv[:, :, 1:]
    k[0, -1, -1] = 2 * q[0, -1, -1]  # The last query's best match, so a kernel that loses the tail cannot pass.
    return q, k, v


@torch.inference_mode()
def run(
    attend: Attention,
    size: tuple[int, int, int],
    device: torch.device | str,
    seconds: float,
    progress: Callable[[float, float], None],
) -> Result:
    """Compares rows of the first result with float64, and every later result with the first, bit for bit.

    `size` is heads, queries and keys. `progress(elapsed, seconds)` may raise.
    """
    q, k, v = _inputs(*size, device)
    rows = torch.linspace(0, q.shape[2] - 1, CHECKED_ROWS, dtype=torch.float64).long().to(device)
    expected = reference(q[:, :, rows], k, v)[0]
    calls, start = 1, time.perf_counter()
    first = attend(q, k, v)
    error = float(((first[:, :, rows] - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not math.isfinite(error):
        return Result(calls, time.perf_counter() - start, None, "the result is not finite")
    failure = None if error < ERROR_BOUND else f"a row is off by {error:.1%}"
    while not failure and (elapsed := time.perf_counter() - start) < seconds:
        progress(elapsed, seconds)
        calls += 1
        if not torch.equal(attend(q, k, v), first):
            failure = f"call {calls:,} gave another result for the same input"
    return Result(calls, time.perf_counter() - start, error, failure)
