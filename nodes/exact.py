"""The sampling steps and the blocks that the user keeps on exact attention."""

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


class ExactParts:
    """Says, from a call's `transformer_options`, whether that call stays on exact attention."""

    def __init__(self, first_steps: float, blocks: str, warn: Callable[[str], None]) -> None:
        if not 0 <= first_steps <= 1:
            raise ValueError(f"exact_first_steps must be a share of the steps from 0 to 1, not {first_steps}")
        self._first_steps = first_steps
        self._blocks = parse_blocks(blocks)
        self._warn = warn
        self._block_seen = False
        self._step: tuple[torch.Tensor | None, bool] = (None, False)

    def number_blocks(self, model: Any) -> None:
        """Learn the running block from ComfyUI's block patches, for models that do not publish `block_index`."""
        patches = model.model_options["transformer_options"].get("patches_replace", {}).get("dit", {})
        for block in self._blocks:
            patch = _announcing(block, patches.get(("double_block", block)))
            model.set_model_patch_replace(patch, "dit", "double_block", block)

    def cover(self, options: dict[str, Any]) -> bool:
        early = self._is_early_step(options)
        named = options.get("block_index", _running_block.get()) in self._blocks
        self._block_seen |= named
        return early or named

    def _is_early_step(self, options: dict[str, Any]) -> bool:
        """Reading a sigma waits for the GPU, so it is done once for each evaluation of the model."""
        sigmas = options.get("sigmas")
        known_sigmas, early = self._step
        if sigmas is not known_sigmas:
            if known_sigmas is not None and self._blocks and not self._block_seen:
                self._warn("exact_blocks has no effect: this model has no such blocks, or does not number them.")
            early = self._first_steps > 0 and self._within_first_steps(sigmas, options.get("sample_sigmas"))
            self._step = (sigmas, early)
        return early

    def _within_first_steps(self, sigmas: torch.Tensor | None, schedule: torch.Tensor | None) -> bool:
        if sigmas is None or schedule is None:
            return False
        steps = len(schedule) - 1
        exact_steps = math.ceil(self._first_steps * steps - 1e-6)
        # A sampler may evaluate the model anywhere within a step, so the step ends only at the next sigma.
        return exact_steps >= steps or float(sigmas.flatten()[0]) > float(schedule[exact_steps]) * (1 + 1e-5)
