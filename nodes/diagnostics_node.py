"""The node that reports on the cards, the kernels and the last render."""

import importlib.metadata
import json
from collections.abc import Callable
from typing import Any

import comfy.model_management
import comfyui_version
import numpy as np
import torch

from keel_attention import errors, safety
from keel_attention.diagnostics import history, privacy
from keel_attention.diagnostics.report import build as build_report

from .ui import feedback, status_text
from .ui.plot import draw_flight

_HOST_PACKAGES = ("comfy-kitchen", "comfy-aimdo", "comfyui-frontend-package")


def _host_versions() -> dict[str, str]:
    packages = (package for name in _HOST_PACKAGES for package in importlib.metadata.distributions(name=name))
    return {"ComfyUI": comfyui_version.__version__, **{package.name: package.version for package in packages}}


def _time_backends(
    device: torch.device, tune: bool, compare: bool, tell: Callable[[str], None]
) -> list[dict[str, Any]] | None:
    from keel_attention import bench

    try:
        # The comparison runs other libraries' INT8 kernels too, which safe mode would not stop.
        if device.type == "cuda" and safety.safe_mode_reason(device.index):
            raise errors.Unsupported("safe mode keeps INT8 attention off this card.")
        if tune:
            bench.tune(device, feedback.progress_bar())
            tell("Tuned: 'keel auto' now chooses by this card's own timings.")
        return bench.quick_comparison(device) if compare else None
    except (errors.Unsupported, errors.DeviceFault, torch.OutOfMemoryError) as error:
        tell(f"Nothing was timed: {error}")
        return None


def _switch(tooltip: str) -> tuple[str, dict[str, Any]]:
    return "BOOLEAN", {"default": False, "tooltip": tooltip}


class AttentionDiagnostics:
    DESCRIPTION = "Says whether each card can run Keel's kernels, what the last render used, and what to do next."
    CATEGORY = "utils/keel"
    FUNCTION = "report"
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING", "STRING", "IMAGE")
    RETURN_NAMES = ("text", "json", "plot")
    OUTPUT_TOOLTIPS = (
        "The report, ready to paste into a bug report. It holds no user names, home paths or card UUIDs.",
        "The same report as JSON.",
        "Power, temperature, clock and memory during the last render, with its events marked.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "compare_backends": _switch("Add a quick speed and error comparison of the backends on this card."),
                "tune": _switch("Time this card once, in under a minute, and let 'keel auto' choose by those timings."),
                "lift_incident": _switch("Let a card that was lost use INT8 attention again, after a new self-test."),
            },
            "optional": {"after": ("*", {"tooltip": "Connect any output to make the report wait for that node."})},
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    @classmethod
    def IS_CHANGED(cls, **_inputs: Any) -> float:
        return float("nan")

    def report(
        self,
        compare_backends: bool = False,
        tune: bool = False,
        lift_incident: bool = False,
        after: Any = None,
        node_id: str | None = None,
    ) -> dict[str, Any]:
        device = comfy.model_management.get_torch_device()
        done = [safety.reset()[1]] if lift_incident else []
        for card in comfy.model_management.get_all_torch_devices():
            feedback.wait_for_self_tests(card)
        comparison = None
        if tune or compare_backends:
            comparison = _time_backends(device, tune, compare_backends, done.append)
        report = build_report(_host_versions(), comparison)
        plot = torch.from_numpy(np.array(draw_flight(history.flight()))).unsqueeze(0) / 255
        shown = "\n\n".join([*privacy.redact(done), report.text])
        status_text.show(node_id, [shown])
        return {"ui": {"text": (shown,)}, "result": (report.text, json.dumps(report.data, indent=2), plot)}
