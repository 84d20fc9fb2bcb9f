"""Which block of the model, and which step of the sampler, a call belongs to."""

import inspect
import itertools
import math
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor

LAST_BLOCK = 999
_ROUNDING = 1e-5  # Of a sigma.
_BLOCK_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")

BlockPatch = Callable[[dict[str, Any], dict[str, Any]], Any]

_running_block: ContextVar[int | None] = ContextVar("keel_running_block", default=None)


def parse_blocks(text: str) -> frozenset[int]:
    """'0, 47-49' gives {0, 47, 48, 49}."""
    blocks: set[int] = set()
    joined = re.sub(r" ?[-\u2013] ?", "-", " ".join(text.split()))
    for part in re.findall(r"[^ ,;\uff0c]+", joined):
        match = _BLOCK_RANGE.fullmatch(part)
        if match is None:
            raise ValueError(f"exact_blocks must list block numbers and ranges such as '0, 47-49', not {part[:40]!r}")
        first, last = sorted((int(match[1]), int(match[2] or match[1])))
        if last > LAST_BLOCK:
            raise ValueError(f"exact_blocks takes block numbers from 0 to {LAST_BLOCK}, not {last}")
        blocks.update(range(first, last + 1))
    return frozenset(blocks)


def _announcing(block: int, previous: BlockPatch | None) -> BlockPatch:
    def run(arguments: dict[str, Any], extra: dict[str, Any]) -> Any:
        token = _running_block.set(block)
        try:
            return previous(arguments, extra) if previous else extra["original_block"](arguments)
        finally:
            _running_block.reset(token)

    return run


def _publishes_block_index(model_class: type) -> bool:
    """This must be known before the model runs, so it is read from the constants of its methods."""
    methods = inspect.getmembers(model_class, inspect.isfunction)
    return any("block_index" in inspect.unwrap(method).__code__.co_consts for _, method in methods)


def number_blocks(model: Any, blocks: frozenset[int]) -> None:
    """Learn when these blocks run from block patches, unless the model says it: any patch turns some caches off."""
    if not blocks or _publishes_block_index(type(getattr(model.model, "diffusion_model", None))):
        return
    patches = model.model_options["transformer_options"].get("patches_replace", {}).get("dit", {})
    for block in blocks:
        patch = _announcing(block, patches.get(("double_block", block)))
        model.set_model_patch_replace(patch, "dit", "double_block", block)


def running_block(options: dict[str, Any]) -> int | None:
    block: int | None = options.get("block_index", _running_block.get())
    return block


def first_steps(share: float, schedule: list[float], from_sigma: float = 0.0) -> int:
    """How many steps are the first `share`, rounded up. A sampler that starts below `from_sigma` has none."""
    return math.ceil(share * (len(schedule) - 1) - 1e-6) if schedule[0] * (1 + _ROUNDING) >= from_sigma else 0


class Steps:
    def __init__(self) -> None:
        self._known: tuple[Tensor | None, int, list[float]] = (
            None,
            0,
            [],
        )  # An evaluation's sigmas, step and schedule.

    def running(self, options: dict[str, Any]) -> int | None:
        """The step of the call with these `transformer_options`, if they tell."""
        sigmas, schedule = options.get("sigmas"), options.get("sample_sigmas")
        if sigmas is None or schedule is None:
            return None
        known, step, _ = self._known
        if sigmas is not known:  # Reading a sigma waits for the GPU, so it is done once for each evaluation.
            values = schedule.tolist()
            step = _step_of(float(sigmas.flatten()[0]), values, step)
            self._known = (sigmas, step, values)
        return step

    def among_first(self, share: float, options: dict[str, Any], from_sigma: float = 0.0) -> bool:
        step = self.running(options) if share else None
        return step is not None and step < first_steps(share, self._known[2], from_sigma)


def _step_of(sigma: float, schedule: list[float], last_step: int) -> int:
    """A sampler may evaluate the model anywhere within a step, so the step ends only at the next sigma.

    The sigmas may fall, rise, or pass the same value twice.
    """
    steps = [
        step
        for step, (start, end) in enumerate(itertools.pairwise(schedule))
        if end < sigma * (1 - _ROUNDING) <= start or start <= sigma * (1 + _ROUNDING) < end
    ]
    if not steps:
        return 0 if abs(sigma - schedule[0]) < abs(sigma - schedule[-1]) else len(schedule) - 2
    return next((step for step in steps if step >= last_step), steps[0])
