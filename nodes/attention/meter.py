"""Measures one sampling run's attention: its time, and on a few samples its error and PyTorch's time.

Nothing here waits for the GPU but `Meter.read`.
"""

import functools
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from keel_attention import errors
from keel_attention.safety import gate

from ..host import compiler
from .adapter import Call, Operands
from .policy import Decision
from .sample import Sample, Stopwatch
from .tally import work

_ALWAYS_TIMED = 10**12  # Multiplications. Such a call takes milliseconds, so its two events cost nothing.
_TIMED_EVERY = 29  # A prime, so that the timed calls move through the blocks.
_SAMPLES_SHARE = 0.005  # The most that samples may add to the time of the calls that they are taken from.
_FEWEST_CALLS_APART = 7
_MINOR_SHARE = 0.1

_seconds_left_out = 0.0


def _clock() -> float:
    return time.perf_counter() - _seconds_left_out


@contextmanager
def left_out() -> Iterator[None]:
    """For work within a sampling run that is no part of its time."""
    global _seconds_left_out
    start = time.perf_counter()
    try:
        yield
    finally:
        _seconds_left_out += time.perf_counter() - start


def duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:,.0f} min"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


@dataclass
class Series:
    """The calls of one shape on one path."""

    calls: int = 0
    work: int = 0
    seconds: list[float] = field(default_factory=list)
    samples: list[tuple[float, float]] = field(default_factory=list)
    unread_times: list[Stopwatch] = field(default_factory=list)
    unread_samples: list[Sample] = field(default_factory=list)
    next_sample: float = 2  # The first call also pays for plans and allocations.
    last_sample: tuple[Stopwatch, Stopwatch] | None = None  # Its cost and its call's time, until they set the next.

    def mean_seconds(self) -> float:
        return statistics.fmean(self.seconds[1:] or self.seconds or [0])


class Meter:
    def __init__(self) -> None:
        self._chance = random.Random(0)
        self._series: dict[object, Series] = defaultdict(Series)
        self._start: float | None = None
        self._failure: str | None = None  # Of a sample.

    def start(self) -> None:
        """The model is loaded, and sampling begins."""
        self._start = self._start or _clock()

    def measure(self, call: Call, decision: Decision) -> Callable[..., None] | None:
        """Count a call that is about to run. If it is to be timed, gives `_finish`, to be called just after it."""
        series, device = self._series[call.shape, decision.backend, decision.sparse is None], call.device
        calls = series.calls = series.calls + 1
        series.work += work(call.shape)
        is_due = not call.has_query_mask and calls >= series.next_sample and self._sample_is_due(series)
        if not (is_due or calls <= 2 or calls % _TIMED_EVERY == 0 or work(call.shape) >= _ALWAYS_TIMED):
            return None
        if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return None
        self.start()
        return functools.partial(self._finish, series, Stopwatch(device), is_due)

    def _finish(self, series: Series, timer: Stopwatch, due: bool, quantised: tuple[Operands, Tensor] | None) -> None:
        """`quantised` is the call's inputs and output, if it ran on Keel's kernels."""
        timer.stop()
        series.unread_times.append(timer)
        if due:
            series.next_sample = math.inf
        if not (due and quantised):
            return
        try:
            with compiler.paused(), gate.unrecorded(), torch.no_grad():
                sample = Sample(*quantised, self._chance)
        except RuntimeError as error:
            if not errors.is_out_of_memory(error):  # A refusal while the plan is paused does not fail it.
                raise
            self._failure = str(error).partition("\n")[0][:200]
            return
        series.unread_samples.append(sample)
        series.next_sample, series.last_sample = series.calls + _FEWEST_CALLS_APART, (sample.cost, timer)

    def _sample_is_due(self, series: Series) -> bool:
        if series.last_sample is None:
            if series.work > _MINOR_SHARE * sum(each.work for each in list(self._series.values())):
                return True
            series.next_sample = 2 * series.calls
        elif series.last_sample[0].ready():
            cost, call = (each.seconds() for each in series.last_sample)
            apart = cost / max(call, 1e-6) / _SAMPLES_SHARE
            series.next_sample, series.last_sample = series.calls + apart * self._chance.uniform(1, 2), None
        return False

    def read(self) -> tuple[str, str]:
        """A sentence on the time saved, and a paragraph on the rest. Either may be empty. Waits for the calls."""
        every = list(self._series.values())
        for series in every:
            while series.unread_times:
                series.seconds.append(series.unread_times.pop(0).seconds())
            while series.unread_samples:
                series.samples.append(series.unread_samples.pop().read())
        if self._start is None or not any(series.seconds for series in every):
            return "", ""
        whole = _clock() - self._start
        attention = min(whole, sum(s.seconds[0] + (s.calls - 1) * s.mean_seconds() for s in every if s.seconds))
        share = f"Attention took about {attention / whole:.0%} of the {duration(whole)} of sampling."
        if not (sampled := [series for series in every if series.samples]):
            return "", f"{share} The error could not be estimated: {self._failure}" if self._failure else share
        squared_error = saved = 0.0
        for series in sampled:
            squared_errors, exact_seconds = zip(*series.samples, strict=True)
            squared_error += series.work * statistics.fmean(squared_errors)
            saved += series.calls * (statistics.median(exact_seconds) - series.mean_seconds())
        error = math.sqrt(squared_error / sum(series.work for series in sampled))
        return (
            f"That {'saved' if saved >= 0 else 'lost'} about {duration(abs(saved))} against PyTorch attention.",
            f"{share} Estimates from samples: over all their calls, Keel's kernels erred by {error:.1%}.",
        )
