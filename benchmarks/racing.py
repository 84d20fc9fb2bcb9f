"""Times several calls against one another."""

import math
import random
from collections.abc import Callable, Sequence

import torch

from keel_attention.bench.timing import batch_times


def race(calls: Sequence[Callable[[], object]], device: torch.device, rounds: int = 7) -> list[float]:
    """Each call's best milliseconds in turns of about 2 ms. The order is shuffled, since a turn moves the clock."""
    counts = [max(1, int(2 / batch_times(call, device, 3, 1)[-1])) for call in calls]
    best, shuffler = [math.inf] * len(calls), random.Random(0)
    for _ in range(rounds):
        for which in shuffler.sample(range(len(calls)), len(calls)):
            calls[which]()  # The batch starts behind this call.
            best[which] = min(best[which], *batch_times(calls[which], device, 1, counts[which]))
    return best
