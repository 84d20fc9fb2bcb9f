"""Times whole calls."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch


def milliseconds(call: Callable[[], object], device: torch.device, seconds: float = 0.15) -> float:
    """The median of five batches of back-to-back calls, which take about `seconds` in all, after a warm-up.

    A call that alone takes longer than that is timed three times.
    """
    call()
    once = batch_times(call, device, 1, 1)[0]
    if once > 1e3 * seconds:
        return statistics.median([once, *batch_times(call, device, 2, 1)])
    call()  # The first batch starts behind this call, as the others start behind theirs.
    return statistics.median(batch_times(call, device, 5, max(1, int(1e3 * seconds / 5 / once))))


def batch_times(call: Callable[[], object], device: torch.device, batches: int, count: int) -> list[float]:
    """Each batch's milliseconds for a call. Nothing waits for the GPU between them."""

    def mark() -> Any:
        if device.type != "cuda":
            return 1e3 * time.perf_counter()
        return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))

    marks = [mark()]
    for _ in range(batches):
        for _ in range(count):
            call()
        marks.append(mark())
    if device.type != "cuda":
        return [(end - start) / count for start, end in itertools.pairwise(marks)]
    marks[-1].synchronize()
    return [start.elapsed_time(end) / count for start, end in itertools.pairwise(marks)]


def scratch_bytes(call: Callable[[], torch.Tensor], device: torch.device) -> int | None:
    """The most memory that the call takes beyond its output. Resets torch's record of the peak."""
    if device.type != "cuda":
        return None
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    out = call()
    return max(torch.cuda.max_memory_allocated(device) - before - out.nbytes, 0)
