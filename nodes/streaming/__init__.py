"""Runs a model's blocks in pieces, so that a long clip fits a small card. docs/memory.md describes it."""

from typing import Any

from comfy.patcher_extension import WrappersMP

from ..models.h3 import streaming as h3
from ..models.ltx import streaming as ltx
from ..models.wan import streaming as wan
from ..ui.feedback import SamplingStatus
from .low_memory import WRAPPER_KEY, LowMemory

FAMILIES = (h3.FAMILY, ltx.FAMILY, wan.FAMILY)


def install(model: Any, mode: str, status: SamplingStatus, keel_attention: bool) -> None:
    """Give a model patcher the node's `low_memory` setting, in place of any earlier node's."""
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY)
    network = getattr(model.model, "diffusion_model", None)
    family = next((family for family in FAMILIES if family.includes(network)), None)
    if family is not None:
        model.add_wrapper_with_key(
            WrappersMP.OUTER_SAMPLE, WRAPPER_KEY, LowMemory(family, mode, status, keel_attention)
        )
    elif mode == "on":
        status.warn(f"low_memory has no effect: it streams only {', '.join(family.name for family in FAMILIES)}.")
