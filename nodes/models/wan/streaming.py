"""How Wan is streamed. The norms of Q and K span all heads, so at its peak a block holds its input, Q and K."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...streaming.block import Block
from ...streaming.calls import Call
from ...streaming.family import Costs, Family, Latent, Setting
from ...streaming.heads import Heads
from ...streaming.part import along, by_frames, first_tensor
from ...streaming.rows import Rows
from ...streaming.twin import Random

_ROW_BYTES = 5000  # The sampler's copies of the latent, and the rotation table.


def _by_frames(e: Tensor, rows: slice, count: int) -> Tensor:
    """Wan 2.2 can give each frame its own timestep."""
    return by_frames(e, rows, math.ceil(count / e.shape[1]))[0]


def _frame_rows(call: Call) -> int:
    e = call.get("e")
    return math.ceil(first_tensor(call).shape[1] / e.shape[1]) if e.ndim == 4 and e.shape[1] > 1 else 1


def _copies(_attention: Any, itemsize: int, fused_rope: bool) -> int:
    """V, and then the result or RoPE's copies, which without its kernel are in float32."""
    return 6 if itemsize == 2 and not fused_rope else 2


def _costs(setting: Setting, _whole: frozenset[str]) -> Costs:
    block, itemsize = setting.network.blocks[0], setting.itemsize
    stream = block.dim * itemsize
    parts = {
        "block": 2 * stream,
        "attention": (3 + _copies(block.self_attn, itemsize, setting.fused_rope)) * stream,
        "cross-attention": 5 * stream,
        "feed-forward": 3 * stream + setting.feed_forward_bytes(block.ffn[0], block.ffn[2]),
        "head": 2 * stream,
    }
    return Costs(_ROW_BYTES + stream, parts)


def _example(network: Any, random: Random) -> tuple[Any, ...]:
    return random(1, network.in_dim, 4, 4, 6), torch.tensor([[0.0, 500, 500, 500]]), random(1, 8, network.text_dim)


def _video(latent: Latent) -> tuple[int, int, int]:
    pixels = 16 if latent.channels == 48 else 8  # Wan 2.2's 5B model has a VAE of its own.
    return 4 * latent.frames - 3, pixels * latent.height, pixels * latent.width


def _rows(latent: Latent, conditioning: dict[str, Any]) -> int:
    guides = [conditioning.get("time_dim_concat"), *(conditioning.get("context_latents") or ())]
    video = latent.frames * math.ceil(latent.height / 2) * math.ceil(latent.width / 2)
    return video + sum(guide[0, 0].numel() // 4 for guide in guides if guide is not None)


_ATTENTION = Heads(
    "attention",
    "self_attn",
    {"freqs": along(1)},
    heads="num_heads",
    by_group="v",
    at_once={"q": "norm_q", "k": "norm_k"},
    output="o",
    share=2.4,
    copies=_copies,
)
_BLOCK = Block(
    "block",
    "blocks",
    # Only a VACE block has an `x` that is not its first argument.
    {"x": along(1), "freqs": along(1), "e": lambda e, *rows: _by_frames(e, *rows) if e.ndim == 4 else e},
    frame_rows=_frame_rows,
    parts=(_ATTENTION, Rows("cross-attention", "cross_attn"), Rows("feed-forward", "ffn")),
    norm="norm1",
    once=("cross_attn.k", "cross_attn.v", "cross_attn.k_img", "cross_attn.v_img"),
)
FAMILY = Family(
    name="Wan",
    host_classes=("comfy.ldm.wan.model.WanModel",),
    parts=(
        _BLOCK,
        replace(_BLOCK, path="vace_blocks"),
        Rows("head", "head", {"e": lambda e, *rows: _by_frames(e, *rows) if e.ndim == 3 else e}),
    ),
    example=_example,
    rows=_rows,
    costs=_costs,
    video=_video,
)
