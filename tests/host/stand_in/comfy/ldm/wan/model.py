"""A model with Wan's layers and hooks."""

import torch
from comfy.ldm.modules.attention import AttentionTensorContainer, ComfyAttention, optimized_attention
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from comfy.quant_ops import ck
from torch import nn


def _for_each_row(learned, e, x):
    by_frame = (learned + e).unbind(2)
    return [table.repeat_interleave(x.shape[1] // e.shape[1], dim=1) if e.shape[1] > 1 else table for table in by_frame]


class SelfAttention(nn.Module):
    def __init__(self, ops, dim):
        super().__init__()
        self.num_heads, self.head_dim = dim // 128, 128
        self.comfy_attention = ComfyAttention()
        self.q, self.k, self.v, self.o = (ops.Linear(dim, dim) for _ in range(4))
        self.norm_q, self.norm_k = ops.RMSNorm(dim, 1e-6), ops.RMSNorm(dim, 1e-6)

    def forward(self, x, freqs, transformer_options):
        pairs = ((self.norm_q, self.q), (self.norm_k, self.k))
        q, k = (ck.apply_rope1(norm(layer(x)).unflatten(2, (self.num_heads, -1)), freqs) for norm, layer in pairs)
        patches = transformer_options.get("patches", {}).get("attn1_patch", ())
        seen = {"q": q, "k": k} if patches else {}
        qkv = [AttentionTensorContainer(tensor) for tensor in (q.flatten(2), k.flatten(2), self.v(x))]
        del q, k
        options = {"preferred_attention": self.comfy_attention, "transformer_options": transformer_options}
        mixed = optimized_attention(*qkv, self.num_heads, **options)
        for patch in patches:
            mixed = patch({"x": mixed, **seen})
        return self.o(mixed)


class CrossAttention(SelfAttention):
    def forward(self, x, context, context_img_len, transformer_options):
        qkv = self.norm_q(self.q(x)), self.norm_k(self.k(context)), self.v(context)
        return self.o(optimized_attention(*qkv, self.num_heads, transformer_options=transformer_options))


class WanAttentionBlock(nn.Module):
    def __init__(self, ops, dim, ffn_dim):
        super().__init__()
        self.dim, self.ffn_dim = dim, ffn_dim
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(dim, 1e-6, affine) for affine in (False, False, True))
        self.self_attn, self.cross_attn = SelfAttention(ops, dim), CrossAttention(ops, dim)
        self.ffn = nn.Sequential(ops.Linear(dim, ffn_dim), nn.GELU("tanh"), ops.Linear(ffn_dim, dim))
        self.modulation = nn.Parameter(torch.empty(1, 6, dim))

    def forward(self, x, e, freqs, context, context_img_len, transformer_options):
        shift, scale, gate, *later = _for_each_row(self.modulation, e, x)
        x = x.addcmul(self.self_attn(shift.addcmul(self.norm1(x), scale + 1), freqs, transformer_options), gate)
        x = x + self.cross_attn(self.norm3(x), context, context_img_len, transformer_options)
        for patch in transformer_options.get("patches", {}).get("attn2_patch", ()):
            x = patch({"x": x})
        shift, scale, gate = later
        return x.addcmul(self.ffn(shift.addcmul(self.norm2(x), scale + 1)), gate)


class Head(nn.Module):
    def __init__(self, ops, dim):
        super().__init__()
        self.dim, self.norm, self.head = dim, nn.LayerNorm(dim, 1e-6, False), ops.Linear(dim, 64)
        self.modulation = nn.Parameter(torch.empty(1, 2, dim))

    def forward(self, x, e):
        shift, scale = _for_each_row(self.modulation, e.unsqueeze(2), x)
        return self.head(shift.addcmul(self.norm(x), scale + 1))


class WanModel(nn.Module):
    def __init__(self, dim, ffn_dim, num_layers, operations, **more):
        super().__init__()
        self.in_dim, self.text_dim = 16, more["text_dim"]
        self.embedding, self.text = operations.Linear(64, dim), operations.Linear(more["text_dim"], dim)
        self.blocks = nn.ModuleList(WanAttentionBlock(operations, dim, ffn_dim) for _ in range(num_layers))
        self.head = Head(operations, dim)
        self.times = nn.Parameter(torch.empty(6, dim))

    def forward(self, *arguments, transformer_options):
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)
        return WrapperExecutor(self._forward, self, wrappers).execute(*arguments, transformer_options)

    def _forward(self, latent, timestep, context, options):
        """`timestep` has one value for each video, or one for each of its frames."""
        x, context = self.embedding(latent.reshape(len(latent), -1, 64)), self.text(context)
        e = (timestep.view(len(x), -1, 1, 1) / 1000 * self.times).to(x.dtype)
        angles = torch.outer(torch.arange(x.shape[1]), torch.linspace(0.01, 1, 64)).view(1, -1, 1, 64, 1)
        freqs = torch.cat([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
        for number, block in enumerate(self.blocks):

            def original(arguments, block=block):
                return {"img": block(arguments["img"], e, freqs, context, None, transformer_options=options)}

            options["block_index"] = number
            patch = options.get("patches_replace", {}).get("dit", {}).get(("double_block", number))
            x = (patch({"img": x}, {"original_block": original}) if patch else original({"img": x}))["img"]
        return self.head(x, e[:, :, 0])
