"""The node that runs a backend on synthetic tensors: one call of any length, or a sustained load."""

import time
from typing import Any

import comfy.model_management
import torch

from keel_attention import safety

from . import board, choices, feedback
from .override import Override

HEAD_DIM = 128
CHECKED_ROWS = 16
WRONG_ERROR = 0.1  # INT8 rounding gives about 0.02; a broken kernel gives about 1.


class _Problem:
    """Random attention inputs, and the exact result for the last queries of the last head."""

    def __init__(self, heads: int, queries: int, keys: int, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)
        self._heads = heads
        self._q, self._k = (
            torch.randn(1, rows, heads, HEAD_DIM, generator=generator, device=device, dtype=torch.bfloat16)
            for rows in (queries, keys)
        )
        # The very last key matches the very last query best, so a kernel that loses the tail cannot pass.
        self._k[0, -1, -1] = 2 * self._q[0, -1, -1]
        q, k = self._q[0, -CHECKED_ROWS:, -1].float(), self._k[0, :, -1].float()
        self._expected = (q @ k.T * HEAD_DIM**-0.5).softmax(-1) @ k

    def worst_error(self, attention: Override) -> float:
        """Run one call. The keys serve as the values too, which halves the memory of a long one."""
        q, k = self._q.transpose(1, 2), self._k.transpose(1, 2)
        output = attention(q, k, k, self._heads, skip_reshape=True)[0, -CHECKED_ROWS:, -HEAD_DIM:]
        return float(((output - self._expected).norm(dim=-1) / self._expected.norm(dim=-1)).max())


def _hold(problem: _Problem, attention: Override, seconds: int) -> str:
    progress = feedback.progress_bar()
    start, calls, worst = time.perf_counter(), 0, 0.0
    while True:
        error = problem.worst_error(attention)
        elapsed, calls, worst = time.perf_counter() - start, calls + 1, max(worst, error)
        if not error < WRONG_ERROR:
            return f"WRONG RESULT in call {calls:,}, after {elapsed:.1f} s: error {error:.1%}."
        if elapsed >= seconds:
            return f"Passed: {calls:,} call(s) in {elapsed:.2f} s, worst checked row off by {worst:.1%}."
        progress(elapsed, seconds)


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
        lines = [f"{attention}: {queries:,} queries on {keys:,} keys, {heads} heads of {HEAD_DIM}."]
        if choice.available:
            lines += self._measure(choice, safe_mode, (heads, queries, keys), seconds)
        else:
            lines.append("Not run: this backend is not available in this ComfyUI.")
        board.show(node_id, lines)
        text = "\n\n".join(lines)
        return {"ui": {"text": (text,)}, "result": (text,)}

    @staticmethod
    def _measure(choice: choices.Choice, safe_mode: bool, size: tuple[int, int, int], seconds: int) -> list[str]:
        device = comfy.model_management.get_torch_device()
        comfy.model_management.unload_all_models()
        if safe_mode and choice.is_keel:
            feedback.wait_for_self_tests(device)
        earlier = safety.usage()
        try:
            outcome = _hold(_Problem(*size, device), Override(choice, safe_mode), seconds)
        except OverflowError as error:
            outcome = f"Refused: {error}"
        warnings = [feedback.SAFE_MODE_OFF] if choice.quantises and not safe_mode else []
        return [outcome, *feedback.calls_since(earlier), *warnings, *feedback.notices()]
