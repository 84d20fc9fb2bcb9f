"""FastH3: H3 with a gate in each block, trained for sparse attention. ComfyUI's own forward uses neither.

An attention call does not carry the gate's input. So for one evaluation each gated layer has a hook, which puts that
into the call's `transformer_options`. A streamed block answers for the gate as it does for Q, K and V.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from keel_attention.call.layouts import Shape

from ...host import compiler
from ..layout import OWN_HOOK, Options
from . import vsa
from .layout import PUBLISHED

DEFAULT_KEEP = 0.2
GATE_DROPPED = (
    "FastH3's gate is being dropped, so this render is not what the model was trained to give. To apply it, let a keel "
    "backend run the attention, with trained_sparse_keep at 0.2 (0.1 for the 4-step preview)."
)
OUT_OF_REACH = "Keel cannot reach FastH3's gate or layout from these calls, so they run dense and without the gate"

_HOME, _GATE = "comfy.ldm.minimax.model", "to_gate_compress"
_TILES, _LAYER = "keel_vsa_tiles", "keel_vsa_layer"


def description(keep: float) -> str:
    assumed = (
        "The weights do not say which FastH3 they are. Keel assumes the 8-step V2; the 4-step preview needs "
        "trained_sparse_keep at 0.1."
        if math.isclose(keep, DEFAULT_KEEP)
        else "The 8-step V2 was trained for trained_sparse_keep at 0.2, and the 4-step preview for 0.1."
    )
    return f"FastH3 runs its trained sparse attention, with its gate and {keep:.0%} of the video's tiles. {assumed}"


def gated_layers(model: Module) -> list[Module]:
    """Other models may use the same name, for a gate with other rules."""
    gated = (module for module in model.modules() if module._modules.get(_GATE) is not None)
    return [layer for layer in gated if any(kind.__module__ == _HOME for kind in type(layer).__mro__)]


def gate_in_use(layer: Module) -> list[Module]:
    """The attention layer's gate, if this evaluation applies it."""
    return [layer.get_submodule(_GATE)] if OWN_HOOK in layer._forward_pre_hooks else []


class Layer(NamedTuple):
    """A gated attention layer, while it runs."""

    module: Any
    x: Tensor
    tiles: vsa.Tiles

    def attend(self, q: Tensor, k: Tensor, v: Tensor, keep: float, attend: vsa.Attend) -> Tensor:
        """In `keel_attention`'s layout."""
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        gate = getattr(self.module, _GATE)(self.x).view(q.shape)
        return vsa.attention(q, k, v, gate, self.tiles, keep, attend).transpose(0, 1)[None]


def calling_layer(shape: Shape, options: Options) -> Layer | None:
    """None also if something between the layer and Keel has changed the call's rows or heads."""
    layer: Layer | None = options.get(_LAYER)
    if layer is None:
        return None
    heads, rows = layer.module.heads, len(layer.x)
    return layer if shape == Shape(1, heads, heads, rows, rows, shape.dim) else None


def _tiles(segments: tuple[tuple[int, int, str], ...], latent: tuple[int, ...], device: torch.device) -> Any:
    """ComfyUI has a segment for each keyframe, where training had one for all."""
    starts = [start for (*_, before), (start, _, kind) in pairwise(segments) if not before == kind == "cond"]
    *prefix, video = (range(*ends) for ends in pairwise([0, *starts, segments[-1][1]]))
    grid = latent[0], latent[1] // 2, latent[2] // 2
    if segments[-1][2] != "video" or math.prod(grid) != len(video):
        return None
    with compiler.paused():  # They serve every block.
        return vsa.tiles_of(prefix, video, grid, device)


@torch.compiler.disable
def _before_layer(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    options = kwargs.get("transformer_options") or {}
    layout = options.get(PUBLISHED)
    if not (args and layout and _TILES in options and layout.seq_len == len(args[0])):
        return None
    tiles = options[_TILES](tuple(layout.segments), tuple(layout.signature[1:4]), args[0].device)
    return tiles and (args, kwargs | {"transformer_options": options | {_LAYER: Layer(module, args[0], tiles)}})


@contextmanager
def gates_in_reach(model: Module, options: Options) -> Iterator[Options]:
    """Encloses one evaluation. The hooks have a fixed key, since a new one would make `torch.compile` start again."""
    layers: list[Any] = gated_layers(model)
    for layer in layers:
        layer._forward_pre_hooks[OWN_HOOK], layer._forward_pre_hooks_with_kwargs[OWN_HOOK] = _before_layer, True
    try:
        yield options | {_TILES: functools.cache(_tiles)}
    finally:
        for layer in layers:
            del layer._forward_pre_hooks[OWN_HOOK], layer._forward_pre_hooks_with_kwargs[OWN_HOOK]
