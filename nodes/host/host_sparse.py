"""ComfyUI's own sparse attention, which a checkpoint or core's node may ask for. ComfyUI 0.33 has neither.

Its calls keep their own pattern. They run on comfy-kitchen's INT8 kernels, so Keel records them, and safe mode makes
them dense.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from comfy.patcher_extension import CallbacksMP

from keel_attention import safety
from keel_attention.call.layouts import Shape

from ..attention import adapter
from ..attention.tally import Tally
from . import bypass

CHECKPOINT = "the checkpoint's sparse attention"
NODE = "ComfyUI's sparse node"
_CHUNKED_OVERRIDE = "chunked_attention_override"
_PREFERRED = "preferred_attention"


def named_methods(model: torch.nn.Module) -> set[str]:
    """The kinds of attention that a checkpoint names for its layers."""
    layers = (layer._modules.get("comfy_attention") for layer in model.modules())
    return {method for layer in layers if (method := getattr(layer, "method", None))}


def of_calling_layer() -> Callable[..., Any] | None:
    """The sparse attention that the checkpoint names for the running call, if any.

    A layer passes it as `preferred_attention`, which ComfyUI's wrapper keeps from an override. So it is read from that
    wrapper's frame.
    """
    frame = inspect.currentframe()
    while frame and _PREFERRED not in frame.f_code.co_varnames:
        frame = frame.f_back
    preferred: Any = frame and frame.f_locals.get(_PREFERRED)
    return preferred.function if is_sparse(getattr(preferred, "method", None)) else None


def is_sparse(method: str | None) -> bool:
    return method not in (None, "comfy_kitchen_int8")


def has_node(model: Any) -> bool:
    return bool(model.get_callbacks(CallbacksMP.ON_PREPARE_STATE, "block_sparse_attention"))


def is_nodes(function: Any) -> bool:
    return bypass.module_of(function).endswith("nodes_sparse_attention")


def _with_block_patches(options: dict[str, Any], attend: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    """On H3 the node hands a block its attention as an argument. `attend` sees those arguments first."""

    def intercepted(patch: Callable[..., Any]) -> Callable[..., Any]:
        def run(arguments: dict[str, Any], extra: dict[str, Any]) -> Any:
            def block(given: dict[str, Any]) -> Any:
                return extra["original_block"](attend(given) if is_nodes(given.get("attention")) else given)

            return patch(arguments, extra | {"original_block": block})

        return run

    replaced = options.get("patches_replace", {})
    blocks = {key: intercepted(patch) for key, patch in replaced.get("dit", {}).items()}
    return options | {"patches_replace": replaced | {"dit": blocks}}


def without_node(options: dict[str, Any], override: Callable[..., Any]) -> dict[str, Any]:
    """One evaluation's `transformer_options`, with the node's three ways in closed."""
    options = _with_block_patches(options, lambda given: {k: v for k, v in given.items() if k != "attention"})
    if is_nodes(options.get(_CHUNKED_OVERRIDE)):
        del options[_CHUNKED_OVERRIDE]
    return options | {bypass.OVERRIDE: override} if is_nodes(options.get(bypass.OVERRIDE)) else options


def with_node_noted(options: dict[str, Any], model: Any, tally: Tally) -> dict[str, Any]:
    """The same, with each call that the node keeps counted and recorded. The overrides show that only afterwards."""
    override: Any = options.get(bypass.OVERRIDE)
    chunked: Any = options.get(_CHUNKED_OVERRIDE)

    def note(tensor: torch.Tensor, shape: Shape) -> None:
        tally.add(shape, NODE)
        safety.note_foreign_int8(adapter.gpu_of(tensor), NODE, shape)

    @torch.compiler.disable
    def before_block(arguments: dict[str, Any]) -> dict[str, Any]:
        layer, rows = model.diffusion_model.blocks[0].attn, len(arguments["img"])
        note(arguments["img"], Shape(1, layer.heads, layer.heads, rows, rows, layer.head_dim))
        return arguments

    @torch.compiler.disable
    def noted_override(
        function: Any, q: torch.Tensor, k: torch.Tensor, v: Any, heads: int, *rest: Any, **named: Any
    ) -> Any:
        earlier = tally.calls
        output = override(function, q, k, v, heads, *rest, **named)
        if tally.calls == earlier:
            note(q, adapter.call_shape(q, k, heads))
        return output

    @torch.compiler.disable
    def noted_chunked(qkv_chunks: Any, heads: int, *rest: Any, **named: Any) -> Any:
        output = chunked(qkv_chunks, heads, *rest, **named)
        if output is not None:
            note(output, adapter.call_shape(output, output, heads))
        return output

    options = _with_block_patches(options, before_block)
    if is_nodes(override):
        options[bypass.OVERRIDE] = noted_override
    if is_nodes(chunked):
        options[_CHUNKED_OVERRIDE] = noted_chunked
    return options
