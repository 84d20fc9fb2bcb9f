"""Tells from a pipeline's scheduler whether a step is one of the first."""

import numbers
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..integrations.sdpa_mode import warn_once


class FirstSteps:
    """It holds the pipeline weakly, so that a model neither keeps a pipeline alive nor takes it along into a copy."""

    def __init__(self, pipeline: Any, share: float) -> None:
        if isinstance(share, bool) or not isinstance(share, (float, int, numbers.Real)) or not 0 <= share <= 1:
            raise ValueError(f"dense_first_steps must be a share of the steps from 0 to 1 (0.2 is 20%), not {share!r}")
        self._pipeline: Callable[[], Any] = weakref.ref(pipeline) if pipeline is not None else lambda: None
        self._share: float = share

    def __deepcopy__(self, copies: dict[int, Any]) -> "FirstSteps":
        return FirstSteps(copies.get(id(self._pipeline()), self._pipeline()), self._share)

    def __reduce__(self) -> tuple[Any, ...]:
        return FirstSteps, (None, self._share)

    def cover(self, timestep: Any) -> bool:
        """`timestep` is what the model was given. A step whose place is unknown counts as one of the first."""
        if not self._share:
            return False
        scheduler: Any = getattr(self._pipeline(), "scheduler", None)
        step = None if getattr(scheduler, "timesteps", None) is None else _step(scheduler, timestep)
        if step is None:
            warn_once("Keel cannot tell the pipeline's step, so attention stays dense. Give dense_first_steps=0")
        return step is None or bool(step / len(scheduler.timesteps) < self._share)


def _step(scheduler: Any, timestep: Any) -> int | None:
    """Its place in the whole schedule, which a render from an image or a video joins part of the way through."""
    if hasattr(scheduler, "step_index"):  # None until the first step is over.
        return scheduler.step_index or getattr(scheduler, "begin_index", None) or 0
    if timestep is None:
        return None
    places = (scheduler.timesteps.cpu() == torch.as_tensor(timestep).max().cpu()).nonzero()
    return int(places[0, 0]) if len(places) else None
