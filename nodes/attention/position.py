"""The sampling steps and the blocks that the user keeps on exact attention."""

import inspect
import math
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

LAST_BLOCK = 999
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


class FirstSteps:
    """Says, from a call's `transformer_options`, whether it belongs to a share of the sampler's steps."""

    def __init__(self, name: str, share: float) -> None:
        if not 0 <= share <= 1:
            raise ValueError(f"{name} must be a share of the steps from 0 to 1, not {share}")
        self._share = share
        self._step: tuple[torch.Tensor | None, bool] = (None, False)

    def cover(self, options: dict[str, Any]) -> bool:
        """Reading a sigma waits for the GPU, so it is done once for each evaluation of the model."""
        sigmas = options.get("sigmas")
        known_sigmas, early = self._step
        if sigmas is not known_sigmas:
            early = self._share > 0 and self._within(sigmas, options.get("sample_sigmas"))
            self._step = (sigmas, early)
        return early

    def _within(self, sigmas: torch.Tensor | None, schedule: torch.Tensor | None) -> bool:
        if sigmas is None or schedule is None:
            return False
        steps = len(schedule) - 1
        first_steps = math.ceil(self._share * steps - 1e-6)
        # A sampler may evaluate the model anywhere within a step, so the step ends only at the next sigma.
        return first_steps >= steps or float(sigmas.flatten()[0]) > float(schedule[first_steps]) * (1 + 1e-5)


class ExactParts:
    """Says, from a call's `transformer_options`, whether that call stays on exact attention."""

    def __init__(self, first_steps: float, blocks: str) -> None:
        self._first_steps = FirstSteps("exact_first_steps", first_steps)
        self._blocks = parse_blocks(blocks)
        self._asked = self._block_seen = False

    def number_blocks(self, model: Any) -> None:
        """Learn the running block from block patches, unless the model says it: any patch turns some caches off."""
        if not self._blocks or _publishes_block_index(type(getattr(model.model, "diffusion_model", None))):
            return
        patches = model.model_options["transformer_options"].get("patches_replace", {}).get("dit", {})
        for block in self._blocks:
            patch = _announcing(block, patches.get(("double_block", block)))
            model.set_model_patch_replace(patch, "dit", "double_block", block)

    def cover(self, options: dict[str, Any]) -> bool:
        named = options.get("block_index", _running_block.get()) in self._blocks
        self._asked, self._block_seen = True, self._block_seen or named
        return self._first_steps.cover(options) or named

    def blocks_match_nothing(self) -> bool:
        """For after a whole evaluation of the model."""
        return self._asked and bool(self._blocks) and not self._block_seen
