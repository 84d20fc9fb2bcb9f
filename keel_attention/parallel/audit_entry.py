"""One entry in `audit()` for a parallel call, from the entries of every rank's groups of heads."""

from typing import NamedTuple

from ..call.audit import AuditedCall
from ..call.layouts import Shape


class GroupFigures(NamedTuple):
    """An `AuditedCall` as plain values, for sending."""

    heads: range
    backend: str
    kernel: str | None
    reason: str | None
    fallback_reason: str | None
    refused: bool
    density: float
    head_errors: list[float]

    @classmethod
    def of(cls, heads: range, call: AuditedCall) -> "GroupFigures":
        return cls(
            heads,
            call.backend,
            call.kernel,
            call.reason,
            call.fallback_reason,
            call.refused,
            call.density,
            call.head_errors,
        )


class AuditedParallelCall(AuditedCall):
    """Where the groups ran on different backends or kernels, or were dense for different reasons, it lists them."""

    def __init__(self, shape: Shape, groups: list[GroupFigures]) -> None:
        """`groups` are in the order of their heads."""
        self.shape, self._groups = shape, groups
        self.backend = _listed([group.backend for group in groups])
        self.kernel = _listed([group.kernel for group in groups]) or None
        self.reason = _listed([group.reason for group in groups]) or None
        self.fallback_reason = _listed([group.fallback_reason for group in groups]) or None
        self.refused = any(group.refused for group in groups)

    @property
    def density(self) -> float:
        return sum(group.density * len(group.heads) for group in self._groups) / self.shape.heads

    @property
    def head_errors(self) -> list[float]:
        return [
            error
            for entry in range(self.shape.batch)
            for group in self._groups
            for error in group.head_errors[entry * len(group.heads) : (entry + 1) * len(group.heads)]
        ]


def _listed(names: list[str | None]) -> str:
    return "; ".join(dict.fromkeys(name for name in names if name))
