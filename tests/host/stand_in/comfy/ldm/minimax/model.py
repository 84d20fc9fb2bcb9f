"""A model with H3's layers, hooks and lifetimes of tensors. `current=False` gives it the signatures of 0.33.

The current host lets a block patch bring its own attention, gives each row its own timestep under a denoise mask, tells
the final layer about the step, publishes its layout, and has stacked heads, FastH3's gate and a model without audio.
"""

from types import SimpleNamespace

import torch
from comfy.ldm.modules.attention import AttentionTensorContainer, ComfyAttention, optimized_attention
from comfy.ops import CastBiasWeightContext
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from comfy.quant_ops import ck
from torch import nn


class Attention(nn.Module):
    def __init__(self, ops, width, heads):
        super().__init__()
        self.heads, self.head_dim, self.comfy_attention = heads, 128, ComfyAttention()
        self.qkv_proj, self.out_proj = ops.Linear(width, heads * 384, False), ops.Linear(heads * 128, width, False)
        self.q_norm, self.k_norm = ops.RMSNorm(128, 1e-5), ops.RMSNorm(128, 1e-5)

    def forward(self, x, rope_freqs, transformer_options):
        fused = self.qkv_proj(x).view(1, len(x), 3, self.heads, self.head_dim)
        gains = self.q_norm.weight, self.k_norm.weight
        ck.rms_rope_split_half_(*fused.unbind(2)[:2], rope_freqs, *gains, self.q_norm.eps, rope_freqs.shape[3] * 2)
        by_head = [AttentionTensorContainer(tensor) for tensor in fused.permute(2, 0, 3, 1, 4)]
        del fused
        options = {"preferred_attention": self.comfy_attention, "transformer_options": transformer_options}
        return self.out_proj(optimized_attention(*by_head, self.heads, skip_reshape=True, **options)[0])


class MLP(nn.Module):
    def __init__(self, ops, width, inner):
        super().__init__()
        self.fc1, self.fc2 = ops.Linear(width, 2 * inner, False), ops.Linear(inner, width, False)

    def forward(self, x):
        halves = self.fc1(x).unflatten(1, (2, -1))
        return self.fc2(nn.functional.silu(halves[:, 0]).mul_(halves[:, 1]))


class Tables(nn.Module):
    def __init__(self, ops, times, width, count, modalities):
        super().__init__()
        self.shape, self.linear = (-1, count, width), ops.Linear(times, modalities * count * width)

    def forward(self, t_emb):
        return self.linear(t_emb).view(self.shape).unbind(1)


class DiTBlock(nn.Module):
    def __init__(self, ops, width, heads, inner, times):
        super().__init__()
        self.norm1, self.norm2 = ops.RMSNorm(width, 1e-5), ops.RMSNorm(width, 1e-5)
        self.attn, self.mlp = Attention(ops, width, heads), MLP(ops, width, inner)
        self.adaln_proj = Tables(ops, times, width, 6, 3)

    def forward(self, x, t_emb, mod_segments, rope_freqs, transformer_options=None, attention=None):
        def attend(h):
            return (attention or self.attn)(h, rope_freqs=rope_freqs, transformer_options=transformer_options)

        tables = self.adaln_proj(t_emb)
        for norm, layers, (shift, scale, gate) in (
            (self.norm1, attend, tables[:3]),
            (self.norm2, self.mlp, tables[3:]),
        ):
            h = norm(x)
            for start, stop, row in mod_segments:
                h[start:stop].mul_(scale[row].to(h.dtype) + 1).add_(shift[row].to(h.dtype))
            h = layers(h)
            for start, stop, row in mod_segments:
                x[start:stop].addcmul_(h[start:stop], gate[row])
        return x


class EarlierBlock(DiTBlock):
    def forward(self, x, t_emb, mod_segments, rope_freqs, transformer_options=None):
        return super().forward(x, t_emb, mod_segments, rope_freqs, transformer_options)


class FinalLayer(nn.Module):
    def __init__(self, ops, width, times, stacked, has_audio):
        super().__init__()
        self.norm, self.adaln_proj = ops.RMSNorm(width, 1e-5), Tables(ops, times, width, 2, 1)
        self.stacked, self.video_out = stacked, ops.Linear(width, 96 * stacked)
        self.audio_out = ops.Linear(width, 32 * stacked) if has_audio else None

    def _project(self, head, rows, grid):
        if self.stacked == 1:
            return head(rows)
        with CastBiasWeightContext(head, rows.dtype) as (weight, _):
            return rows @ weight.unflatten(0, (self.stacked, -1))[int(grid[0])].T

    def forward(self, x, t_emb, video_seg, audio_seg, sigma, sample_sigmas, grids):
        shift, scale = self.adaln_proj(t_emb)
        outputs = []
        for head, segment, grid in zip((self.video_out, self.audio_out), (video_seg, audio_seg), grids, strict=False):
            start, stop, row = segment
            rows = (self.norm(x[start:stop]) * (scale[row].float() + 1) + shift[row]).float()
            outputs.append(self._project(head, rows, grid) * (sigma + 1))
        return outputs


class EarlierFinalLayer(FinalLayer):
    def forward(self, x, t_emb, video_seg, audio_seg):
        return tuple(super().forward(x, t_emb, video_seg, audio_seg, 0, None, ([1], [1])))


class MiniMaxH3Model(nn.Module):
    def __init__(self, hidden_size, num_layers, num_attention_heads, ffn_hidden_size, operations, **more):
        super().__init__()
        self.current, times, has_audio = more.get("current", True), more["time_embed_dim"], "pdd_sigmas" not in more
        block, final = (DiTBlock, FinalLayer) if self.current else (EarlierBlock, EarlierFinalLayer)
        sizes = (hidden_size, num_attention_heads, ffn_hidden_size, times)
        self.video_patch_proj = operations.Linear(96, hidden_size)
        if has_audio:
            self.audio_patch_proj = operations.Linear(32, hidden_size)
        self.blocks = nn.ModuleList(block(operations, *sizes) for _ in range(num_layers))
        for each in self.blocks if more.get("gate_compress") else ():
            each.attn.to_gate_compress = operations.Linear(hidden_size, 128 * num_attention_heads, False)
        self.final_layer = final(operations, hidden_size, times, more.get("pdd_steps", 1), has_audio)
        self.times = nn.Parameter(torch.empty(3, times))

    def forward(self, *arguments, transformer_options, **more):
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)
        return WrapperExecutor(self._forward, self, wrappers).execute(*arguments, transformer_options, **more)

    def _embed_and_pack(self, context, video, audio=None):
        embedded = self.video_patch_proj(video.float().reshape(-1, 96)).to(context.dtype)
        sound = [] if audio is None else [self.audio_patch_proj(audio.float().reshape(-1, 32)).to(context.dtype)]
        h = torch.cat([context[0], *sound, embedded[0:]])
        return h, len(h) - len(embedded), None if self.current else embedded

    def _forward(self, x, timestep, context, options, denoise_mask=None):
        h, sound, _kept_to_the_end = self._embed_and_pack(context, *x if isinstance(x, list) else [x])
        text, end = context.shape[1], len(h)
        if self.current:
            rows = [(0, text, "text"), (text, sound, "audio"), (sound, end, "video")]
            signature = (text, *(x[0] if isinstance(x, list) else x).shape[2:], (sound - text) // 2)
            options["minimax_h3_layout"] = SimpleNamespace(seq_len=end, segments=rows, signature=signature)
        time = 0 if denoise_mask is None else 2 * denoise_mask.flatten().long()
        angles = torch.outer(torch.arange(end), torch.linspace(0.01, 1, 48)).view(1, end, 1, 48, 1)
        rope = (
            torch.cat([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2)).to(h.dtype)
        )
        del angles
        segments = [segment for segment in ((0, text, 1), (text, sound, 5)) if segment[0] < segment[1]]
        given = {"t_emb": self.times, "mod_segments": [*segments, (sound, end, 3 * time)]}
        given |= {"rope_freqs": rope, "transformer_options": options}
        for number, block in enumerate(self.blocks):

            def original(arguments, block=block):
                return {"img": block(arguments["img"], **{key: arguments[key] for key in arguments.keys() - {"img"}})}

            if self.current:
                options["block_index"] = number
            patch = options.get("patches_replace", {}).get("dit", {}).get(("double_block", number))
            arguments = {"img": h, **given}
            h = (patch(arguments, {"original_block": original}) if patch else original(arguments))["img"]
        step = (timestep[0] / 1000, None, [[1.0, 0.0]] * len(segments)) if self.current else ()
        audio = (text, sound, 1) if sound > text else None
        return list(self.final_layer(h, self.times, (sound, end, time), audio, *step))


class MiniMaxH3ImageModel(MiniMaxH3Model):
    """It is given `pdd_sigmas`, and one latent."""
