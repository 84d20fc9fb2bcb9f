"""The node that chooses a model's attention backend."""

from typing import Any

from comfy.model_patcher import ModelPatcher

from . import bypass, choices, feedback, streaming, switch
from .exact import ExactParts, parse_blocks
from .override import Override
from .sampling import Sampling
from .sparsity import Sparsity

_LOW_MEMORY = ("auto", "on", "off")


def _share(default: float, tooltip: str) -> tuple[str, dict[str, Any]]:
    return "FLOAT", {"default": default, "min": 0.0, "max": 1.0, "step": 0.01, "tooltip": tooltip}


class ModelAttentionBackend:
    DESCRIPTION = "Runs this model's attention on Keel's INT8 kernels, or on one of ComfyUI's backends to compare."
    CATEGORY = "model/patch"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("A copy of the model that uses the chosen attention. Other models are left alone.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        steps = "The share of the sampling steps, from the first, to keep on exact attention. 0.25 keeps 2 of 8."
        blocks = "Blocks to keep on exact attention, counted from 0. For example: 0, 47-49"
        tolerance = "The error that sparse attention may add to each call: 0.05 is 5%. More is faster. 0 is dense."
        dense_steps = "With sparse attention, the share of the sampling steps, from the first, to keep dense."
        low_memory = "Runs each block in pieces, so that a longer clip fits. auto: only when the whole would not fit."
        return {
            "required": {"model": ("MODEL", {"tooltip": "The diffusion model, after any LoRAs."}), **choices.widgets()},
            "optional": {
                "exact_first_steps": _share(0.0, steps),
                "exact_blocks": ("STRING", {"default": "", "tooltip": blocks}),
                "sparse_tolerance": _share(0.0, tolerance),
                "dense_first_steps": _share(0.2, dense_steps),
                "low_memory": (list(_LOW_MEMORY), {"default": "auto", "tooltip": low_memory}),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    @classmethod
    def VALIDATE_INPUTS(cls, exact_blocks: str | None = None) -> bool | str:
        """Refuses a mistyped block list when it is queued, before any model loads."""
        try:
            parse_blocks(exact_blocks or "")
        except ValueError as error:
            return str(error)
        return True

    def patch(
        self,
        model: Any,
        attention: str = choices.DEFAULT,
        safe_mode: bool = True,
        exact_first_steps: float = 0.0,
        exact_blocks: str = "",
        node_id: str | None = None,
        sparse_tolerance: float = 0.0,
        dense_first_steps: float = 0.2,
        low_memory: str = "auto",
    ) -> tuple[Any]:
        if low_memory not in _LOW_MEMORY:
            raise ValueError(f"low_memory must be one of {', '.join(map(repr, _LOW_MEMORY))}, not {low_memory!r}")
        if switch.added(node_id) and (
            not isinstance(model, ModelPatcher) or bypass.OVERRIDE in model.model_options["transformer_options"]
        ):
            return (model,)  # The loader has chosen its attention, or its model is not one of ComfyUI's.
        choice = choices.choose(attention)
        status = feedback.SamplingStatus(node_id)
        exact = ExactParts(exact_first_steps, exact_blocks)
        if not choice.available:
            status.warn(f"{choice.label} is not available in this ComfyUI, so {choices.PYTORCH.label} runs instead.")
            choice = choices.PYTORCH
        sparsity = Sparsity(sparse_tolerance, dense_first_steps)
        if sparse_tolerance and not choice.can_be_sparse:
            status.warn(f"sparse_tolerance has no effect on {choice.label}. It needs keel auto or keel int8.")
            sparsity.tolerance = 0
        if choice.quantises and not safe_mode:
            status.warn(feedback.SAFE_MODE_OFF)

        patched = model.clone()
        Sampling(Override(choice, safe_mode), exact, sparsity, status).attach(patched)
        if choice.quantises:
            exact.number_blocks(patched)
        streaming.install(patched, low_memory, status, choice.is_keel)
        return (patched,)
