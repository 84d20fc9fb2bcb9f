"""Keel's ComfyUI nodes. Their ids are stored in users' workflows, and never change."""

import logging

import comfy.model_management
from comfy.ldm.modules.attention import register_attention_function, wrap_attn
from comfy_execution.cache_provider import register_cache_provider

from keel_attention import errors, safety

from .attention import choices, override
from .attention_node import ModelAttentionBackend
from .compare_node import AttentionCompare
from .diagnostics_node import AttentionDiagnostics
from .host import compiler, switch
from .host.watch import PromptWatch
from .stress_node import AttentionStress
from .ui import feedback, status_text

CLASSES: dict[str, type] = {
    "KeelModelAttentionBackend": ModelAttentionBackend,
    "KeelAttentionCompare": AttentionCompare,
    "KeelAttentionDiagnostics": AttentionDiagnostics,
    "KeelAttentionStress": AttentionStress,
}
DISPLAY_NAMES = {
    "KeelModelAttentionBackend": "Model Attention Backend (Keel)",
    "KeelAttentionCompare": "Compare Attention (Keel)",
    "KeelAttentionDiagnostics": "Attention Diagnostics (Keel)",
    "KeelAttentionStress": "Attention Stress Test (Keel)",
}


def start() -> None:
    """Join the host, and begin the self-tests in the background."""
    errors.forbid_retries_while(compiler.is_planning)
    register_attention_function(choices.REGISTRY_NAME, wrap_attn(override.keel_auto))
    register_cache_provider(PromptWatch(("KeelModelAttentionBackend", "KeelAttentionCompare", "KeelAttentionStress")))
    if server := status_text.server():
        server.add_on_prompt_handler(switch.on_prompt)
        server.routes.get("/keel/status/{workflow}")(status_text.serve_texts)
    if advice := feedback.repair_advice():
        logging.getLogger("keel").warning(advice)
    devices = comfy.model_management.get_all_torch_devices()
    safety.start_self_tests([device.index for device in devices if device.type == "cuda"])
