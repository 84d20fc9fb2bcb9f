"""ComfyUI's own sparse attention, which a checkpoint or core's node may ask for. ComfyUI 0.33 has neither.

Its calls keep their own pattern. They run on comfy-kitchen's INT8 kernels, so Keel records them, and safe mode makes
them dense.
"""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from comfy.patcher_extension import CallbacksMP

from . import bypass
from .meter import Shape
from .override import call_shape

CHECKPOINT = "the checkpoint's sparse attention"
NODE = "ComfyUI's sparse node"
_CHUNKED_OVERRIDE = "chunked_attention_override"

# The attention function that the running layer's checkpoint names, if it is sparse.
layers_own: ContextVar[Callable[..., Any] | None] = ContextVar("keel_layers_own_attention", default=None)


@torch.compiler.disable
def _enter_layer(layer: Any, _inputs: Any) -> None:
    layers_own.set(layer.comfy_attention.function)


@torch.compiler.disable
def _leave_layer(*_layer_inputs_and_output: Any) -> None:
    layers_own.set(None)


def follow_layers(model: torch.nn.Module, until: ExitStack) -> set[str]:
    """Keep `layers_own` current, since an override is not told its layer. Gives the checkpoint's named methods."""
    methods = set()
    for layer in model.modules():
        if method := getattr(layer._modules.get("comfy_attention"), "method", None):
            methods.add(method)
        if is_sparse(method):
            until.enter_context(layer.register_forward_pre_hook(_enter_layer))
            until.enter_context(layer.register_forward_hook(_leave_layer))
    until.callback(_leave_layer)
    return methods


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


def with_node_noted(
    options: dict[str, Any], model: Any, calls_seen: Callable[[], int], note: Callable[[torch.Tensor, Shape], None]
) -> dict[str, Any]:
    """The same, with `note` told of each call that the node keeps. The overrides show that only afterwards."""
    override: Any = options.get(bypass.OVERRIDE)
    chunked: Any = options.get(_CHUNKED_OVERRIDE)

    @torch.compiler.disable
    def before_block(arguments: dict[str, Any]) -> dict[str, Any]:
        layer, rows = model.diffusion_model.blocks[0].attn, len(arguments["img"])
        note(arguments["img"], (1, layer.heads, layer.heads, rows, rows, layer.head_dim))
        return arguments

    @torch.compiler.disable
    def noted_override(
        function: Any, q: torch.Tensor, k: torch.Tensor, v: Any, heads: int, *rest: Any, **named: Any
    ) -> Any:
        earlier = calls_seen()
        output = override(function, q, k, v, heads, *rest, **named)
        if calls_seen() == earlier:
            note(q, call_shape(q, k, heads))
        return output

    @torch.compiler.disable
    def noted_chunked(qkv_chunks: Any, heads: int, *rest: Any, **named: Any) -> Any:
        output = chunked(qkv_chunks, heads, *rest, **named)
        if output is not None:
            note(output, call_shape(output, output, heads))
        return output

    options = _with_block_patches(options, before_block)
    if is_nodes(override):
        options[bypass.OVERRIDE] = noted_override
    if is_nodes(chunked):
        options[_CHUNKED_OVERRIDE] = noted_chunked
    return options
