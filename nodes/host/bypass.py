"""Finds the likely cause when a model's attention goes round Keel."""

import re
from typing import Any

from keel_attention import safety

from ..ui import status_text

OVERRIDE = "optimized_attention_override"
_ATTENTION_PATCH = re.compile(r"(attn|(?<!comfy_)attention)\w*(\.forward)?$")


def module_of(patch: Any) -> str:
    """ComfyUI names a plugin's or an extra's module by its path."""
    return str(getattr(getattr(patch, "func", patch), "__module__", ""))


def author(patch: Any) -> str:
    plugin = re.search(r"custom_nodes[\\/]([^\\/.]+)", module_of(patch))
    return f"a node of {plugin[1].replace('_x_', '.')}" if plugin else "another node"


def takeover(model: Any, override_is_known: bool) -> str | None:
    """What stands between the model's layers and Keel. It may pass calls on, or keep them."""
    if not override_is_known:
        override = model.model_options["transformer_options"].get(OVERRIDE)
        return f"{author(override)}, later in the chain, has chosen this model's attention"
    for name, patch in model.object_patches.items():
        if _ATTENTION_PATCH.search(name):
            return f"{author(patch)} has replaced this model's attention layers"
    return None


def is_compiled(model: Any) -> bool:
    patches = model.object_patches.values()
    return "torch_compile_kwargs" in model.model_options or any(hasattr(patch, "_orig_mod") for patch in patches)


def cause_of_silence(compiled: bool) -> str:
    """Why no call came, when no other node took them."""
    if compiled:
        return "the model runs code that was compiled before Keel joined it (restart ComfyUI to compile it again)"
    return "this model does not let nodes choose its attention (nor do ACE-Step 1.5, Hunyuan3D 2.1 and Ernie)"


def report(cause: str) -> None:
    """Keel has seen none of a sampling run's attention."""
    safety.note_unobserved(cause)
    status_text.alert(
        f"Keel was bypassed: no attention call reached it, so safe mode did not apply. Likely cause: {cause}."
    )
