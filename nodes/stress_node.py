"""The node that runs a backend on synthetic tensors: one call of any length, or a sustained load."""

from typing import Any

import comfy.model_management
import torch

from keel_attention.diagnostics import privacy, soak

from .attention import choices
from .attention.override import Override
from .attention.policy import Policy
from .ui import feedback, status_text


def _soak(attention: Override, size: tuple[int, int, int], device: torch.device, seconds: int) -> str:
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return attention(q, k, v, q.shape[1], skip_reshape=True, skip_output_reshape=True)

    calls, elapsed, error, failure = soak.run(attend, size, device, seconds, feedback.progress_bar())
    if failure:
        return f"WRONG RESULT in call {calls:,}, after {elapsed:.1f} s: {failure}."
    return f"Passed: {calls:,} call(s) in {elapsed:.2f} s, worst checked row off by {error:.1%}."


class AttentionStress:
    DESCRIPTION = "Runs attention on random tensors and checks the result. A long run can crash an unstable card."
    CATEGORY = "utils/keel"
    FUNCTION = "run"
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("text",)
    OUTPUT_TOOLTIPS = ("What happened, as shown on the node.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        def integer(default: int, least: int, most: int, tooltip: str) -> tuple[str, dict[str, Any]]:
            return "INT", {"default": default, "min": least, "max": most, "tooltip": tooltip}

        seconds = "0 makes one call. More repeats it back to back, which may force a reboot on an unstable card."
        return {
            "required": {
                **choices.widgets(),
                "heads": integer(56, 1, 256, "Heads of 128 channels. MiniMax H3 has 56."),
                "queries": integer(128, 1, 1_000_000, "Query rows."),
                "keys": integer(299_521, 1, 1_000_000, "Key rows. At 56 heads, 299,521 take 4.3 GB."),
                "seconds": integer(0, 0, 3600, seconds),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    @classmethod
    def IS_CHANGED(cls, **_inputs: Any) -> float:
        return float("nan")

    def run(
        self,
        attention: str,
        safe_mode: bool,
        heads: int,
        queries: int,
        keys: int,
        seconds: int,
        node_id: str | None = None,
    ) -> dict[str, Any]:
        choice = choices.choose(attention)
        lines = [f"{attention}: {queries:,} queries on {keys:,} keys, {heads} heads of {soak.HEAD_SIZE}."]
        if choice.available:
            lines += self._measure(choice, safe_mode, (heads, queries, keys), seconds)
        else:
            lines.append("Not run: this backend is not available in this ComfyUI.")
        status_text.show(node_id, lines)
        text = privacy.anonymous_text("\n\n".join(lines))
        return {"ui": {"text": (text,)}, "result": (text,)}

    @staticmethod
    def _measure(choice: choices.Choice, safe_mode: bool, size: tuple[int, int, int], seconds: int) -> list[str]:
        device = comfy.model_management.get_torch_device()
        comfy.model_management.unload_all_models()
        if safe_mode and choice.is_keel:
            feedback.wait_for_self_tests(device)
        override = Override(Policy(choice, safe_mode))
        try:
            outcome = _soak(override, size, device, seconds)
        except OverflowError as error:
            outcome = f"Refused: {error}"
        warnings = [feedback.SAFE_MODE_OFF] if choice.quantises and not safe_mode else []
        return [outcome, *override.tally.lines(), *override.tally.kernels(), *warnings, *feedback.notices(safe_mode)]
