"""Runs some heads and rows of a call on PyTorch's attention too, to estimate the call's error and time saved."""

import random
import time
from typing import Any

import torch
from torch import Tensor

from .adapter import Operands

_HEADS = 8
_KEY_BYTES = 96 << 20  # PyTorch's guarded path takes this much of K and V in one piece.
_ROWS_PER_MULTIPROCESSOR = 512  # Four full waves of 128-row blocks, so that the sample's time scales to the call.

_prepared: set[object] = set()  # The samples that PyTorch has met: cuDNN builds a plan for each new shape.


class Stopwatch:
    """Times the work that is given to a device from now until `stop`."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._start = self._end = self._mark()

    def _mark(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def stop(self) -> None:
        self._end = self._mark()

    def ready(self) -> bool:
        return self._stream is None or bool(self._end.query())

    def seconds(self) -> float:
        if self._stream is None:
            return float(self._end - self._start)
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1000


class Sample:
    """It outlives its block, so it keeps nothing on the GPU."""

    def __init__(self, operands: Operands, out: Tensor, chance: random.Random) -> None:
        q, k, v, mask, scale = operands
        self.cost = Stopwatch(q.device)
        batch, heads, queries, _ = q.shape
        gqa_ratio = heads // k.shape[1]
        head_bytes = 2 * k[:, 0].numel() * k.element_size()
        kv_heads = max(1, min(k.shape[1], _HEADS // gqa_ratio, _KEY_BYTES // head_bytes))
        first = chance.randrange(k.shape[1] - kv_heads + 1)
        of_keys, of_queries = slice(first, first + kv_heads), slice(first * gqa_ratio, (first + kv_heads) * gqa_ratio)
        multiprocessors = torch.cuda.get_device_properties(q.device).multi_processor_count if q.is_cuda else 1
        blocks = multiprocessors * _ROWS_PER_MULTIPROCESSOR // (128 * batch * kv_heads * gqa_ratio)
        count = min(queries, 128 * max(blocks, 1))
        rows = torch.arange(count, device=q.device) * queries // count
        self._share = kv_heads * gqa_ratio * count / (heads * queries)
        if mask is not None and mask.ndim == 4 and mask.shape[1] > 1:
            mask = mask[:, of_queries]
        piece = Operands(q[:, of_queries].index_select(2, rows), k[:, of_keys], v[:, of_keys], mask, scale)
        signature = (q.device, q.dtype, mask is None, *((x.shape, x.stride()) for x in piece[:3]))
        if signature not in _prepared:
            piece.attend("pytorch")
            _prepared.add(signature)
        self._exact_time = Stopwatch(q.device)
        exact = piece.attend("pytorch")
        self._exact_time.stop()
        distance = out[:, of_queries].index_select(2, rows).sub_(exact)
        sizes = [torch.linalg.vector_norm(x, dim=(0, 2, 3), dtype=torch.float32) for x in (distance, exact)]
        self._squared_error = (sizes[0] / sizes[1].clamp(min=1e-30)).square().mean().to("cpu", non_blocking=True)
        self.cost.stop()

    def read(self) -> tuple[float, float]:
        """The mean of the heads' squared relative errors, and the seconds that PyTorch would take for the call."""
        self.cost.seconds()  # Waits for the copy.
        return float(self._squared_error), self._exact_time.seconds() / self._share
