"""Times whole calls."""

import statistics
import time
from collections.abc import Callable

import torch


def milliseconds(call: Callable[[], object], device: torch.device, seconds: float = 0.15) -> float:
    """The median of five batches of back-to-back calls, which take about `seconds` in all, after a warm-up.

    A call that alone takes longer than that is timed three times.
    """

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / count

    batch(1)
    once = batch(1)
    if once > seconds:
        return 1e3 * statistics.median([once, batch(1), batch(1)])
    return 1e3 * statistics.median(batch(max(1, int(seconds / 5 / once))) for _ in range(5))


def scratch_bytes(call: Callable[[], torch.Tensor], device: torch.device) -> int | None:
    """The most memory that the call takes beyond its output. Resets torch's record of the peak."""
    if device.type != "cuda":
        return None
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    out = call()
    return max(torch.cuda.max_memory_allocated(device) - before - out.nbytes, 0)
