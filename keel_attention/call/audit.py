"""Tells what each call ran on, how many of its tiles it kept, and what that cost."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from ..backends.int8.plan import Plan, outcomes, read_outcome
from .route import Route
from .sparsity import BlockMask, Sparsity

open_audits: ContextVar[tuple[list["AuditedCall"], ...]] = ContextVar("keel_audits", default=())


@contextmanager
def audit() -> Iterator[list["AuditedCall"]]:
    """Gives a list that gains an entry for each attention call on this thread. It makes no call wait."""
    calls: list[AuditedCall] = []
    token = open_audits.set((*open_audits.get(), calls))
    try:
        yield calls
    finally:
        open_audits.reset(token)


def note(route: Route, sparse: Sparsity | None, scratch: Tensor | None = None) -> None:
    """Call just after a call's launches."""
    entry = AuditedCall(route, sparse, scratch)
    for calls in open_audits.get():
        calls.append(entry)


class AuditedCall:
    """Reading `density` or an error may wait for the GPU. In a CUDA graph, they are those of the last replay."""

    def __init__(self, route: Route, sparse: Sparsity | None, scratch: Tensor | None) -> None:
        self.shape = route.call.shape
        self.backend = route.backend
        self.kernel = route.kernel
        self.reason = route.why_dense  # Why a call that asked for sparsity ran dense.
        self.fallback_reason, self.refused = route.fallback_reason, route.refused
        self._tiles = route.plan.sparse_tiles if isinstance(route.plan, Plan) else 0
        self._copied: torch.cuda.Event | None = None
        self._blocks = 0
        if scratch is not None and self._tiles:
            self._copy(outcomes(scratch, self.shape.batch * self.shape.heads))
        elif isinstance(sparse, BlockMask) and sparse.keep.numel():
            self._blocks = sparse.keep.numel()
            self._copy(_count(sparse.keep))

    @property
    def density(self) -> float:
        """The share of tiles that were computed in full, or of a `BlockMask`'s blocks. 1.0 for a dense call."""
        if self._blocks:
            return int(self._read()) / self._blocks
        if not self._tiles:
            return 1.0
        return float(read_outcome(self._read(), "kept", torch.int32).double().mean()) / self._tiles

    @property
    def error(self) -> float:
        """The root mean square of `head_errors`."""
        errors = self.head_errors
        return math.hypot(*errors) / math.sqrt(max(len(errors), 1))

    @property
    def head_errors(self) -> list[float]:
        """For each batch entry's heads, the estimated relative L2 distance from the call with every tile kept."""
        if not self._tiles:
            return [0.0] * (self.shape.batch * self.shape.heads)
        return read_outcome(self._read(), "error", torch.float32).tolist()

    def __repr__(self) -> str:
        reason = f", dense because {self.reason}" if self.reason else ""
        return (
            f"<attention on {self.kernel or self.backend}: density {self.density:.3f}, error {self.error:.1%}{reason}>"
        )

    def _copy(self, found: Tensor) -> None:
        if found.is_cuda:
            with torch.cuda.device(found.device):
                if not torch.cuda.is_current_stream_capturing():
                    # To the host, since ComfyUI pays dearly for GPU memory that outlives a block.
                    self._outcomes = found.to("cpu", non_blocking=True)
                    self._copied = torch.cuda.current_stream().record_event()
                    return
        self._outcomes = found.clone()

    def _read(self) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._outcomes.cpu()


def _count(keep: Tensor) -> Tensor:
    """In parts, since PyTorch widens what it sums to 8 bytes an entry."""
    rows = max((1 << 22) * keep.shape[2] // keep.numel(), 1)
    return torch.stack([part.sum() for part in keep.split(rows, 2)]).sum()
