"""The node that shows what each attention setting costs and saves on the user's own render."""

import re
from typing import Any

from comfy.patcher_extension import WrappersMP

from .compare.comparison import KEY, Comparison

_TOLERANCES = "0.05, 0.1"
_MOST_TOLERANCES, _MOST_STEPS = 6, 10
_NUMBER = re.compile(r"(\d*\.?\d+)(%?)")


def parse_tolerances(text: str) -> list[float]:
    """'0.1, 5%' gives [0.05, 0.1]."""
    tolerances = set()
    for part in re.findall(r"[^\s,;\uff0c]+", text.replace(" %", "%")):
        match = _NUMBER.fullmatch(part) if len(part) < 20 else None
        tolerance = float(match[1] + "e-2" * bool(match[2])) if match else 0
        if not 0 < tolerance < 1:
            raise ValueError(
                f"tolerances must be shares above 0 and below 1, with a decimal point, such as '{_TOLERANCES}' for "
                f"5% and 10%, not {part[:40]!r}"
            )
        tolerances.add(tolerance)
    if len(tolerances) > _MOST_TOLERANCES:
        raise ValueError(f"tolerances takes at most {_MOST_TOLERANCES} values, not {len(tolerances)}")
    return sorted(tolerances)


class AttentionCompare:
    DESCRIPTION = "Tries exact, dense INT8 and sparse attention at a few steps of a render, and shows time and error."
    SEARCH_ALIASES = ("compare attention", "sparse tolerance", "attention benchmark")
    CATEGORY = "model/patch"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("A copy of the model that renders the same result, and makes the comparison on the way.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tolerances = "The values of sparse_tolerance to try, beside exact attention and dense INT8. 0.05 is 5%."
        steps = "How many steps to try them at. Each costs one extra step for each tolerance, and two more."
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "The diffusion model, after Keel's attention node."}),
                "tolerances": ("STRING", {"default": _TOLERANCES, "tooltip": tolerances}),
                "steps": ("INT", {"default": 3, "min": 1, "max": _MOST_STEPS, "tooltip": steps}),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    @classmethod
    def VALIDATE_INPUTS(cls, tolerances: str | None = None) -> bool | str:
        """Refuses a mistyped list when it is queued, before any model loads."""
        try:
            parse_tolerances(tolerances or "")
        except ValueError as error:
            return str(error)
        return True

    def patch(
        self, model: Any, tolerances: str = _TOLERANCES, steps: int = 3, node_id: str | None = None
    ) -> tuple[Any]:
        if not 1 <= steps <= _MOST_STEPS:
            raise ValueError(f"steps must be from 1 to {_MOST_STEPS}, not {steps}")
        comparison = Comparison(parse_tolerances(tolerances), steps, node_id)
        patched = model.clone()
        patched.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, KEY)
        patched.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, comparison)
        return (patched,)
