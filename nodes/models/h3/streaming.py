"""How H3 is streamed. At its peak a block holds the stream, attention's results, and one small group's Q, K and V."""

import functools
import math
from typing import Any

import comfy.quant_ops
import torch
from torch import Tensor

from ...streaming.block import Block, Reach
from ...streaming.calls import FIRST, Call, answering
from ...streaming.family import Costs, Family, Latent, Setting
from ...streaming.heads import Heads, Input
from ...streaming.part import along
from ...streaming.rows import DeferredRows, Rows
from ...streaming.twin import Random
from . import fast, vsa

# A run of rows, and its row in the tables of shifts, scales and gates: one for all, or a tensor with one for each.
Segment = tuple[int, int, int | Tensor]

# comfy-kitchen's one-pass norm takes gain - 1 in bf16, which would lose a small gain. So it is given a multiple.
_BOOST = 256
_SAMPLER_BYTES = 4700  # A row of the sampler's copies of the latent, and of the embedding's input.


def _segments(segments: list[Segment], rows: slice, _count: int = 0) -> list[Segment]:
    """Their parts in a chunk, counted from its start."""
    parts: list[Segment] = []
    for start, stop, row in segments:
        first, last = max(start, rows.start), min(stop, rows.stop)
        if first < last:
            its_row = row[first - start : last - start] if isinstance(row, Tensor) and row.ndim else row
            parts.append((first - rows.start, last - rows.start, its_row))
    return parts


def _video_segment(segment: Segment, rows: slice, _count: int) -> Segment:
    start = segment[0] + rows.start
    ((_, count, row),) = _segments([segment], slice(start, segment[0] + rows.stop))
    return start, start + count, row


def _fused_input(block: Any, call: Call, reach: Reach) -> Input:
    """Each group of heads needs the input again, so within a segment the norm and the modulation become one pass."""
    x, norm, segments = call.get(FIRST), block.norm1, call.get("mod_segments")

    @functools.cache
    def folded(start: int, boost: int) -> tuple[Tensor, Tensor]:
        """What the host makes of a normed row of zeros, and of one of ones, gives its shift and its scale."""
        probe = torch.arange(2, dtype=torch.float32, device=x.device)[:, None].repeat(1, x.shape[1])
        with answering(norm, lambda _x: probe):
            shift, at_one = reach(slice(start, start + 2))
        gain = boost * norm.weight * (at_one - shift) - int(boost > 1)
        return gain.to(x.dtype), (boost * shift).to(x.dtype)

    def inputs(rows: slice, may_boost: bool) -> tuple[Tensor, float]:
        boost = _BOOST if may_boost else 1
        start, stop, row = next(segment for segment in segments if segment[1] > rows.start)
        fusable = isinstance(norm, torch.nn.RMSNorm) and norm.elementwise_affine and not isinstance(row, Tensor)
        if not fusable or stop < max(rows.stop, start + 2):
            return reach(rows), 1
        gain, shift = folded(start, boost)
        if boost == 1:
            return torch.rms_norm(x[rows], x.shape[1:], gain, norm.eps).add_(shift), 1
        return comfy.quant_ops.ck.rms_adaln(x[rows], gain, shift, norm.eps), boost

    return inputs


def _copies(attention: Any, _itemsize: int, fused_rope: bool, gated: bool = False) -> int:
    """Q, K and V, and then RoPE's copies, or the result and ComfyUI 0.33's copy of V. A gate becomes the result."""
    gated = gated or bool(fast.gate_in_use(attention))
    clones = "clone" in getattr(getattr(type(attention).forward, "__code__", None), "co_names", ())
    return 4 + clones + gated * vsa.WORKING_COPIES if fused_rope else 7 + gated


def _costs(setting: Setting, whole: frozenset[str]) -> Costs:
    network, itemsize = setting.network, setting.itemsize
    attention, mlp = network.blocks[0].attn, network.blocks[0].mlp
    hidden, results = mlp.fc2.out_features, attention.out_proj.in_features * itemsize
    stream = hidden * itemsize
    keeps_embedding = "embedding" in whole and not hasattr(network, "_embed_and_pack")
    parts = {
        "block": 2 * stream,
        "attention": stream + _copies(attention, itemsize, setting.fused_rope, setting.trained_sparse) * results,
        "feed-forward": 2 * stream + setting.feed_forward_bytes(mlp.fc1, mlp.fc2),
        "final layer": 8 * hidden,
        "embedding": 4 * hidden,
    }
    return Costs(_SAMPLER_BYTES + 192 * itemsize + stream * (1 + keeps_embedding), parts)


def _example(network: Any, random: Random) -> tuple[Any, ...]:
    video = random(1, 24, 2, 4, 6)
    x = [video, random(1, 32, 2, 2)] if hasattr(network, "audio_patch_proj") else video
    return x, torch.tensor([500.0]), random(1, 5, network.video_patch_proj.out_features)


def _video(latent: Latent) -> tuple[int, int, int]:
    return max(1, (latent.frames - 2) // 5 * 17 + 5), 16 * latent.height, 16 * latent.width


def _rows(latent: Latent, conditioning: dict[str, Any]) -> int:
    guides = [*(conditioning.get("minimax_keyframes") or ()), *(conditioning.get("minimax_refs") or ())]
    sizes = {"latent": 24 * 2 * 2, "audio_latent": 32}
    guide_rows = sum(g[key].numel() // size for g in guides for key, size in sizes.items() if g.get(key) is not None)
    text, audio = conditioning.get("cross_attn"), 2 * round(_video(latent)[0] * 40 / 24)
    video = latent.frames * math.ceil(latent.height / 2) * math.ceil(latent.width / 2)
    return int((0 if text is None else text.shape[1]) + guide_rows + audio + video)


_ATTENTION = Heads(
    "attention",
    "attn",
    {"rope_freqs": along(1)},
    axis=0,
    by_group="qkv_proj",
    gates=fast.gate_in_use,
    output="out_proj",
    share=0.815,  # With the stream and the sampler's bytes, that is 28 KB a row and 0.5 GB.
    spare_bytes=450_000_000,
    copies=_copies,
)
FAMILY = Family(
    name="MiniMax H3",
    host_classes=("comfy.ldm.minimax.model.MiniMaxH3Model", "comfy.ldm.minimax.model.MiniMaxH3ImageModel"),
    parts=(
        Block(
            "block",
            "blocks",
            {"mod_segments": _segments, "rope_freqs": along(1), "attention": lambda *_: None},
            axis=0,
            parts=(_ATTENTION, Rows("feed-forward", "mlp", axis=0)),
            norm="norm1",
            once=("adaln_proj",),
            brought="attention",
            faster_input=_fused_input,
        ),
        Rows(
            "final layer",
            "final_layer",
            {FIRST: lambda x, *_: x, "video_seg": _video_segment},
            axis=0,
            count=lambda call: call.get("video_seg")[1] - call.get("video_seg")[0],
            hold=False,
        ),
        DeferredRows("embedding", "video_patch_proj"),
    ),
    example=_example,
    rows=_rows,
    costs=_costs,
    video=_video,
    latent_frames_step=5,
    compiled=True,
)
