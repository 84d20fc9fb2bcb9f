"""A model with LTX-2's layers: a video and an audio stream that read each other, and are both changed in place."""

import torch
from comfy.ldm.modules import attention as host
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from comfy.quant_ops import ck
from torch import nn


class CompressedTimestep:
    __slots__ = ("data", "num_frames", "patches_per_frame")

    def __init__(self, by_row, frame_rows):
        self.patches_per_frame = frame_rows if by_row.shape[1] > 1 else 1
        self.data = by_row[:, :: self.patches_per_frame].contiguous()
        self.num_frames = self.data.shape[1]

    def entry(self, table, index):
        entry = table[index] + self.data.unflatten(2, (len(table), -1))[:, :, index]
        return entry.repeat_interleave(self.patches_per_frame, 1)


class Attention(nn.Module):
    def __init__(self, ops, width, context_width, heads, dim, gated):
        super().__init__()
        self.heads, self.comfy_attention = heads, host.ComfyAttention()
        self.to_q, self.to_k, self.to_v = (ops.Linear(size, heads * dim) for size in (width, *[context_width] * 2))
        self.q_norm, self.k_norm = ops.RMSNorm(heads * dim, 1e-5), ops.RMSNorm(heads * dim, 1e-5)
        self.to_gate_logits = ops.Linear(width, heads) if gated else None
        self.to_out = nn.Sequential(ops.Linear(heads * dim, width))

    def forward(self, x, context=None, mask=None, pe=None, k_pe=None, transformer_options=None):
        def turned(rows, tables):
            return ck.apply_rope1(rows.unflatten(2, (self.heads, -1)), tables[0]).flatten(2) if tables else rows

        source = x if context is None else context
        q, k = turned(self.q_norm(self.to_q(x)), pe), turned(self.k_norm(self.to_k(source)), k_pe or pe)
        out = host.optimized_attention(
            q, k, self.to_v(source), self.heads, mask, transformer_options=transformer_options
        )
        del q, k
        if self.to_gate_logits is not None:
            out = (out.unflatten(2, (self.heads, -1)) * self.to_gate_logits(x).sigmoid()[..., None]).flatten(2)
        return self.to_out(out)


class FeedForward(nn.Module):
    def __init__(self, ops, width):
        super().__init__()
        self.net = nn.Sequential(ops.Linear(width, 4 * width), nn.GELU("tanh"), ops.Linear(4 * width, width))

    def forward(self, x):
        return self.net(x)


class Block(nn.Module):
    def __init__(self, ops, video, audio, gated):
        super().__init__()
        wide, narrow = video[0] * video[1], audio[0] * audio[1]
        self.attn1, self.attn2 = (Attention(ops, wide, wide, *video, gated) for _ in range(2))
        self.audio_attn1, self.audio_attn2 = (Attention(ops, narrow, narrow, *audio, gated) for _ in range(2))
        self.audio_to_video_attn = Attention(ops, wide, narrow, *audio, gated)
        self.video_to_audio_attn = Attention(ops, narrow, wide, *audio, gated)
        self.ff, self.audio_ff = FeedForward(ops, wide), FeedForward(ops, narrow)
        self.scale_shift_table = nn.Parameter(torch.empty(6, wide))

    def forward(self, x, texts, v_timestep, v_cross_scale_shift_timestep, v_cross_gate_timestep, v_pe, **more):
        (video, audio), table, options = x, self.scale_shift_table, {"transformer_options": more["transformer_options"]}
        video_pe, audio_pe = more["v_cross_pe"], more["a_cross_pe"]

        def normed(timestep, entries, index):
            return ck.rms_adaln(video, timestep.entry(entries, index), timestep.entry(entries, index + 1))

        runs_video = options["transformer_options"].get("run_vx", True)
        if runs_video:
            result = self.attn1(normed(v_timestep, table, 0), mask=more["self_attention_mask"], pe=v_pe, **options)
            video += result * v_timestep.entry(table, 2)
            del result
            video += self.attn2(video, texts[0], **options)
        audio += self.audio_attn1(audio, **options)
        audio += self.audio_attn2(audio, texts[1], **options)
        if runs_video:
            rows = normed(v_cross_scale_shift_timestep, table[:4], 0)
            rows = self.audio_to_video_attn(rows, audio, pe=video_pe, k_pe=audio_pe, **options)
            video += rows * v_cross_gate_timestep.entry(table[:1], 0)
        rows = normed(v_cross_scale_shift_timestep, table[:4], 2)
        audio += self.video_to_audio_attn(audio, context=rows, pe=audio_pe, k_pe=video_pe, **options)
        del rows
        if runs_video:
            video += self.ff(normed(v_timestep, table, 3)) * v_timestep.entry(table, 5)
        audio += self.audio_ff(audio)
        return video, audio


class TimestepEmbedding(nn.Module):
    def __init__(self, ops, width, count):
        super().__init__()
        self.first, self.second = ops.Linear(1, width), ops.Linear(width, count * width)

    def forward(self, timestep, dtype):
        embedded = self.first(timestep[:, None].to(dtype))
        return self.second(embedded), embedded


def _rotations(x, heads, dim):
    angles = torch.outer(torch.arange(x.shape[1]), torch.linspace(0.01, 1, heads * dim // 2)).view(
        1, -1, heads, dim // 2
    )
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2)), False


class LTXAVModel(nn.Module):
    def __init__(self, num_layers, num_attention_heads, audio_num_attention_heads, operations, **more):
        super().__init__()
        self.video = (num_attention_heads, more["attention_head_dim"])
        self.audio = (audio_num_attention_heads, more["audio_attention_head_dim"])
        wide, narrow = more["cross_attention_dim"], more["audio_cross_attention_dim"]
        self.in_channels, self.caption_proj_before_connector, self.widths = 128, True, (wide, narrow)
        self.patchify_proj, self.audio_patchify_proj = operations.Linear(128, wide), operations.Linear(128, narrow)
        self.adaln_single = TimestepEmbedding(operations, wide, 6)
        self.av_ca_video_scale_shift_adaln_single = TimestepEmbedding(operations, wide, 4)
        self.av_ca_a2v_gate_adaln_single = TimestepEmbedding(operations, wide, 1)
        gated = more.get("apply_gated_attention", False)
        self.transformer_blocks = nn.ModuleList(
            Block(operations, self.video, self.audio, gated) for _ in range(num_layers)
        )
        self.norm_out, self.proj_out = nn.LayerNorm(wide, elementwise_affine=False), operations.Linear(wide, 128)

    def forward(self, *arguments, transformer_options, **more):
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)
        return WrapperExecutor(self._forward, self, wrappers).execute(*arguments, transformer_options, **more)

    def _forward(self, x, timesteps, context, options, guide_attention_entries=None, **_guides):
        """The video's timestep is one for each video, or one for each row."""
        video = self.patchify_proj(x[0].flatten(2).mT)
        audio = self.audio_patchify_proj(x[1].transpose(1, 2).flatten(2))
        batch, frame_rows, timestep = len(video), x[0].shape[3:].numel(), timesteps[0].view(len(video), -1)
        table, embedded = self.adaln_single(timestep[:, ::frame_rows].flatten(), video.dtype)
        given = {"v_timestep": CompressedTimestep(table.view(batch, -1, table.shape[-1]), 1)}
        embedded = CompressedTimestep(embedded.view(batch, -1, embedded.shape[-1]), 1)
        if timestep.shape[1] > 1:
            given["v_timestep"].patches_per_frame = embedded.patches_per_frame = frame_rows
        for name, embed in (
            ("v_cross_scale_shift_timestep", self.av_ca_video_scale_shift_adaln_single),
            ("v_cross_gate_timestep", self.av_ca_a2v_gate_adaln_single),
        ):
            table, _ = embed(timestep.flatten(), video.dtype)
            given[name] = CompressedTimestep(table.view(batch, -1, table.shape[-1]), frame_rows)
        del table, _
        mask = None
        if guide_attention_entries:
            mask = video.new_zeros(1, 1, 1, video.shape[1])
            mask[..., -frame_rows:] = -1
        given |= {"v_pe": _rotations(video, *self.video), "self_attention_mask": mask, "transformer_options": options}
        given |= {"v_cross_pe": _rotations(video, *self.audio), "a_cross_pe": _rotations(audio, *self.audio)}
        for block in self.transformer_blocks:
            video, audio = block((video, audio), context.split(self.widths, -1), **given)
        return self._process_output([video, audio], [embedded, None], x[0].shape)

    def _process_output(self, x, embedded_timestep, shape):
        modulated = self.norm_out(x[0]) * embedded_timestep[0].entry(x[0].new_ones(1, 1), 0)
        return [self.proj_out(modulated).mT.reshape(shape), x[1]]
