"""The node that chooses a model's attention backend."""

from dataclasses import replace
from typing import Any

from comfy.model_patcher import ModelPatcher

from . import models, streaming
from .attention import choices
from .attention.policy import Policy
from .attention.position import parse_blocks
from .attention.sampling import Sampling
from .host import bypass, switch
from .models.h3 import fast
from .models.h3.layout import H3Layout
from .ui import feedback

_LOW_MEMORY = ("auto", "on", "off")
_ADVANCED_SWITCH = {"label_on": "on", "label_off": "off", "advanced": True}
# With an example of each.
_SHARES = {"exact_first_steps": 0.25, "sparse_tolerance": 0.05, "dense_first_steps": 0.2, "trained_sparse_keep": 0.2}


def _share(name: str, default: float, tooltip: str, **options: Any) -> tuple[str, dict[str, Any]]:
    label = f"{name} ({_SHARES[name]:g} = {_SHARES[name]:.0%})"
    limits = {"min": 0.0, "max": 1.0, "step": 0.01}
    return "FLOAT", {"default": default, **limits, "display_name": label, "tooltip": tooltip, **options}


class ModelAttentionBackend:
    DESCRIPTION = "Runs this model's attention on Keel's INT8 kernels, or on one of ComfyUI's backends to compare."
    SEARCH_ALIASES = ("sparse attention", "sage attention", "int8 attention", "low vram", "low memory", "speed up")
    CATEGORY = "model/patch"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("A copy of the model that uses the chosen attention. Other models are left alone.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        steps = "The share (not the number) of the first sampling steps to keep on exact attention. 0.25 keeps 2 of 8."
        blocks = "Blocks to keep on exact attention, counted from 0. For example: 0, 47-49"
        tolerance = "The error that sparse attention may add to each call: 0.05 is 5%. More is faster. 0 is dense."
        dense_steps = "With sparse attention, the share (not the number) of the first sampling steps to keep dense."
        low_memory = "Runs each block in pieces, so that a longer clip fits. auto: only when the whole would not fit."
        references = "With sparse attention on MiniMax H3, lets reference images and videos be sparse too."
        keep = (
            "Only for FastH3: the share of tiles that it was trained to keep. 0.2 for V2, 0.1 for the 4-step preview."
        )
        return {
            "required": {"model": ("MODEL", {"tooltip": "The diffusion model, after any LoRAs."}), **choices.widgets()},
            "optional": {
                "exact_first_steps": _share("exact_first_steps", 0.0, steps, advanced=True),
                "exact_blocks": ("STRING", {"default": "", "tooltip": blocks, "advanced": True}),
                "sparse_tolerance": _share("sparse_tolerance", 0.0, tolerance),
                "dense_first_steps": _share("dense_first_steps", 0.2, dense_steps, advanced=True),
                "low_memory": (list(_LOW_MEMORY), {"default": "auto", "tooltip": low_memory}),
                "sparse_references": ("BOOLEAN", {"default": False, **_ADVANCED_SWITCH, "tooltip": references}),
                "trained_sparse_keep": _share("trained_sparse_keep", fast.DEFAULT_KEEP, keep, advanced=True),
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
        sparse_references: bool = False,
        trained_sparse_keep: float = fast.DEFAULT_KEEP,
    ) -> tuple[Any]:
        if low_memory not in _LOW_MEMORY:
            raise ValueError(f"low_memory must be one of {', '.join(map(repr, _LOW_MEMORY))}, not {low_memory!r}")
        if switch.added(node_id) and (
            not isinstance(model, ModelPatcher) or bypass.OVERRIDE in model.model_options["transformer_options"]
        ):
            return (model,)  # The loader has chosen its attention, or its model is not one of ComfyUI's.
        choice = choices.choose(attention)
        status = feedback.SamplingStatus(node_id, safe_mode)
        if not choice.available:
            status.warn(f"{choice.label} is not available in this ComfyUI, so {choices.PYTORCH.label} runs instead.")
            choice = choices.PYTORCH
        layout, blocks = models.layout_of(model), parse_blocks(exact_blocks)
        sparsity = sparse_tolerance, dense_first_steps, sparse_references, trained_sparse_keep
        policy = Policy(choice, safe_mode, layout, exact_first_steps, blocks, *sparsity)
        if not (choice.is_keel and fast.gated_layers(model.model)):
            policy = replace(policy, trained_sparse_keep=0.0)
        if sparse_tolerance and not choice.can_be_sparse:
            status.warn(f"sparse_tolerance has no effect on {choice.label}. It needs keel auto or keel int8.")
            policy = replace(policy, sparse_tolerance=0.0)
        if policy.sparse_tolerance and policy.trained_sparse_keep:
            status.warn("sparse_tolerance has no effect on FastH3, which has its own sparse attention.")
            policy = replace(policy, sparse_tolerance=0.0)
        for name, example in _SHARES.items():  # The browser turns any larger number into 1.
            if getattr(policy, name) == 1 and (policy.sparse_tolerance or name != "dense_first_steps"):
                status.warn(
                    f"{name} is 1, which means 100%. It is a share, at most 1: for {example:.0%}, type {example}."
                )
        if sparse_references and not (policy.sparse_tolerance and isinstance(layout, H3Layout)):
            status.warn("sparse_references has no effect: it needs MiniMax H3, and a sparse_tolerance above 0.")
        if choice.quantises and not safe_mode:
            status.warn(feedback.SAFE_MODE_OFF)

        patched = model.clone()
        Sampling(policy, status).attach(patched)
        streaming.install(patched, low_memory, status, choice.is_keel)
        return (patched,)
