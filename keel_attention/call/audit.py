"""Tells what each call ran on, how many of its tiles it kept, and what that cost."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from .int8 import Plan
from .routing import Route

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


def note(route: Route, scratch: Tensor | None = None) -> None:
    """Call just after a call's launches."""
    entry = AuditedCall(route, scratch)
    for calls in open_audits.get():
        calls.append(entry)


class AuditedCall:
    """Reading `density` or an error may wait for the GPU. In a CUDA graph, they are those of the last replay."""

    def __init__(self, route: Route, scratch: Tensor | None) -> None:
        self.shape = route.call.shape  # batch, heads, key heads, queries, keys, head size
        self.backend = route.backend
        self.kernel = route.kernel
        self.reason = route.why_dense  # Why a call that asked for sparsity ran dense.
        self._tiles = route.plan.sparse_tiles if isinstance(route.plan, Plan) else 0
        self._copied: torch.cuda.Event | None = None
        self._outcomes = torch.empty(0, 4, device="cpu")
        if scratch is not None and self._tiles:
            self._copy(scratch)

    @property
    def density(self) -> float:
        """The share of tiles that were computed in full. 1.0 for a dense call."""
        return float(self._read().view(torch.int32)[:, 2].double().mean()) / self._tiles if self._tiles else 1.0

    @property
    def error(self) -> float:
        """The root mean square of `head_errors`."""
        return float(self._read()[:, 1].square().mean().sqrt()) if self._tiles else 0.0

    @property
    def head_errors(self) -> list[float]:
        """For each batch entry's heads, the estimated relative L2 distance from the call with every tile kept."""
        return self._read()[:, 1].tolist() if self._tiles else [0.0] * (self.shape[0] * self.shape[1])

    def __repr__(self) -> str:
        reason = f", dense because {self.reason}" if self.reason else ""
        return (
            f"<attention on {self.kernel or self.backend}: density {self.density:.3f}, error {self.error:.1%}{reason}>"
        )

    def _copy(self, scratch: Tensor) -> None:
        """Scratch starts with each head's `Outcome` (native/kernels/sparse/scheme.h): cut, error, kept, load."""
        outcomes = scratch[: 16 * self.shape[0] * self.shape[1]].view(torch.float32).view(-1, 4)
        if scratch.is_cuda:
            with torch.cuda.device(scratch.device):
                if not torch.cuda.is_current_stream_capturing():
                    # To the host, since ComfyUI pays dearly for GPU memory that outlives a block.
                    self._outcomes = outcomes.to("cpu", non_blocking=True)
                    self._copied = torch.cuda.current_stream().record_event()
                    return
        self._outcomes = outcomes.clone()

    def _read(self) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._outcomes.cpu()
