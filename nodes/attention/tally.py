"""What a run's attention calls ran on. They weigh by their work, since a call may be any number of heads."""

import math
from collections import Counter, defaultdict
from typing import Any

from keel_attention.call.layouts import Shape

_SPARSE = "sparse INT8"
_NAMES = {"int8": "dense INT8", "precise": "keel precise", "pytorch": "PyTorch"}
_HEAVY = 0.25  # Of the scores in a head of the run's largest call. Smaller calls are routine, and go unexplained.


def work(shape: Shape) -> int:
    """In multiplications."""
    return 2 * shape.batch * shape.heads * shape.queries * shape.keys * shape.dim


class Tally:
    def __init__(self) -> None:
        self.calls, self.has_masked = 0, False
        self._kernels: set[str] = set()
        self._work: Counter[tuple[str, str | None, int]] = Counter()  # By path, reason and a head's scores.
        self._unread: list[Any] = []  # Sparse calls, from `keel_attention.audit`. They hold nothing on the GPU.
        self._read_work = self._kept = self._squared_error = 0.0

    def add(self, shape: Shape, backend: str, reason: str | None = None) -> None:
        self.calls += 1
        self._work[_NAMES.get(backend, backend), reason, shape.queries * shape.keys] += work(shape)

    def add_audited(self, call: Any, asked_for_sparse: bool, reason: str | None) -> None:
        reason = call.fallback_reason or reason or call.reason
        is_sparse = asked_for_sparse and reason is None
        self.add(call.shape, _SPARSE if is_sparse else call.backend, reason)
        if call.kernel:
            self._kernels.add(call.kernel)
        if is_sparse:
            self._unread.append(call)

    def add_masked(self, calls: list[Any], reason: str | None) -> None:
        """Audited calls under a block mask, which holds on any backend."""
        self.has_masked = True
        for call in calls:
            path = "sparse PyTorch" if call.backend == "pytorch" else _SPARSE
            self.add(call.shape, path, call.fallback_reason or reason)
            self._kernels.update(filter(None, [call.kernel]))

    def kernels(self) -> list[str]:
        """A sentence that names Keel's kernels, if any ran."""
        return [f"Kernels: {', '.join(sorted(self._kernels))}."] if self._kernels else []

    def sparsity(self) -> tuple[float, float] | None:
        """The mean density and error of the sparse calls, if there were any. Waits for them."""
        while self._unread:
            call = self._unread.pop()
            self._read_work += work(call.shape)
            self._kept += work(call.shape) * call.density
            self._squared_error += work(call.shape) * call.error**2
        if not self._read_work:
            return None
        return self._kept / self._read_work, math.sqrt(self._squared_error / self._read_work)

    def lines(self, time_saved: str = "") -> list[str]:
        """What ran, and why heavy calls did not take the fastest path. It waits for nothing."""
        outcomes = [(*key, its_work / self._work.total()) for key, its_work in self._work.most_common() if its_work]
        largest = max((scores for _, _, scores, _ in outcomes), default=0)
        paths: dict[str, float] = defaultdict(float)
        reasons: dict[str, float] = defaultdict(float)
        for path, reason, scores, share in outcomes:
            paths[path] += share
            if reason and scores >= _HEAVY * largest:
                reasons[f"{path}: {reason.rstrip('.')}"] += share
        by_share = sorted(paths.items(), key=lambda item: -item[1])
        ran = " and ".join(f"{share:.0%} on {path}" for path, share in by_share if share > 0.005)
        why = [f"Calls with {max(share, 0.01):.0%} of the work stayed on {its}." for its, share in reasons.items()]
        return [f"Attention ran {ran}. {time_saved}".rstrip(), *why] if ran else []
