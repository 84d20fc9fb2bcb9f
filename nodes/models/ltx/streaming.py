"""How LTX-2 is streamed. At its peak a block holds the video, its tables of rotations, Q and K. The audio is small."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from ...streaming.block import Block
from ...streaming.calls import FIRST, Call, map_tensors
from ...streaming.family import Costs, Family, Setting
from ...streaming.heads import Heads
from ...streaming.layers import is_linear
from ...streaming.part import Cutter, along, by_frames
from ...streaming.rows import DeferredRows, Rows, RowsUpTo
from ...streaming.twin import Random

_ROW_BYTES = 5000  # The sampler's copies of the latent.


def _video_of(cutter: Cutter) -> Cutter:
    return lambda pair, *rows: type(pair)((cutter(pair[0], *rows), *pair[1:]))


def _rotations(tables: Any, rows: slice, _count: int) -> Any:
    return map_tensors(lambda table: table[:, rows], tables)


def _timestep(timestep: Any, rows: slice, _count: int) -> Any:
    """The host keeps one embedding for the whole video, one for each frame, or one for each row."""
    if timestep.num_frames == 1:
        return timestep
    cut = copy.copy(timestep)
    cut.data, shared = by_frames(timestep.data, rows, timestep.patches_per_frame)
    cut.num_frames = cut.data.shape[1]
    cut.patches_per_frame = shared if cut.num_frames > 1 else 1
    return cut


def _frame_rows(call: Call) -> int:
    return int(call.get("v_timestep").patches_per_frame)


def _mask_rows(conditioning: dict[str, Any]) -> int:
    """The guides' rows of the attention mask, which the host makes if any guide is weakened."""
    guides = conditioning.get("guide_attention_entries") or ()
    weakened = any(guide["strength"] != 1 or guide.get("pixel_mask") is not None for guide in guides)
    return sum(math.prod(guide.get("latent_shape") or [guide["pre_filter_count"]]) for guide in guides) * weakened


def _costs(setting: Setting, _whole: frozenset[str]) -> Costs:
    block, itemsize = setting.network.transformer_blocks[0], setting.itemsize
    up, *_, down = filter(is_linear, block.ff.modules())
    stream = down.out_features * itemsize
    rotations = 2 * stream + 2 * block.audio_to_video_attn.to_q.out_features * itemsize
    timesteps = (len(block.scale_shift_table) + 6) * stream * setting.masked_within_frames
    mask = max(map(_mask_rows, setting.conditionings), default=0) * itemsize
    tables = 3 * stream * setting.masked  # The shift, scale and gate of each frame, written out for each row.
    parts = {
        "block": 2 * stream + tables,
        "attention": 6 * stream,
        "cross-attention": 4 * stream + tables,
        "feed-forward": 2 * stream + setting.feed_forward_bytes(up, down),
        "timestep embedding": 5 * stream * setting.masked,
        "output": 3 * stream + tables,
    }
    return Costs(_ROW_BYTES + stream + rotations + timesteps + mask, parts)


def _example(network: Any, random: Random) -> tuple[Any, ...]:
    block = network.transformer_blocks[0]
    widths = block.attn2.to_k.in_features + block.audio_attn2.to_k.in_features
    text = random(1, 6, widths if network.caption_proj_before_connector else 2 * network.caption_channels)
    by_row: Tensor = torch.tensor([0, 0.5, 0.5, 0.5]).repeat_interleave(6).view(1, -1, 1)
    return [random(1, network.in_channels, 4, 2, 3), random(1, 8, 5, 16)], (by_row, torch.tensor([0.5])), text


_TIMESTEPS = ("v_timestep", "v_cross_scale_shift_timestep", "v_cross_gate_timestep")
_KEYS_AND_VALUES = [f"{of}.{layer}" for of in ("attn2", "audio_to_video_attn") for layer in ("to_k", "k_norm", "to_v")]
_ATTENTION = Heads(
    "attention",
    "attn1",
    {"pe": _rotations, "mask": lambda *_: None},  # Only a trial is cut by rows, and the mask is the host's to apply.
    by_group="to_v",
    at_once={"to_q": "q_norm", "to_k": "k_norm", "to_gate_logits": ""},
    output="to_out.0",
    share=2.65,
    copies=lambda *_: 3,
)
FAMILY = Family(
    name="LTX-2",
    host_classes=("comfy.ldm.lightricks.av_model.LTXAVModel",),
    parts=(
        Block(
            "block",
            "transformer_blocks",
            {FIRST: _video_of(along(1)), "v_pe": _rotations, "v_cross_pe": _rotations}
            | dict.fromkeys(_TIMESTEPS, _timestep),
            frame_rows=_frame_rows,
            parts=(_ATTENTION, Rows("cross-attention", "attn2"), Rows("feed-forward", "ff")),
            once=("audio_attn1", "audio_attn2", *_KEYS_AND_VALUES),
            gathers="video_to_audio_attn",
        ),
        DeferredRows("timestep embedding", "av_ca_video_scale_shift_adaln_single"),
        DeferredRows("timestep embedding", "av_ca_a2v_gate_adaln_single"),
        RowsUpTo(
            "output",
            "",
            {FIRST: _video_of(along(1)), "embedded_timestep": _video_of(_timestep)},
            method="_process_output",
            through=("norm_out", "proj_out"),
        ),
    ),
    example=_example,
    rows=lambda latent, _conditioning: latent.frames * latent.height * latent.width,
    costs=_costs,
    video=lambda latent: (8 * latent.frames - 7, 32 * latent.height, 32 * latent.width),
)
