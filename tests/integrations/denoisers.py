"""Tiny diffusers transformers with random weights, and inputs of `side` x `side` image rows for them."""

import diffusers
import torch

TEXT = 24


def wan(side, heads=2):
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=heads, attention_head_dim=32, text_dim=16, freq_dim=16, ffn_dim=32, num_layers=1
    )
    return model, {
        "hidden_states": torch.randn(1, 16, 1, 2 * side, 2 * side),
        "encoder_hidden_states": torch.randn(1, TEXT, 16),
        "timestep": torch.tensor([500]),
    }


def flux(side, heads=2, text=TEXT):
    """A double-stream block, which joins text and image in its attention, and a single-stream one."""
    model = diffusers.FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=heads,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(8, 12, 12),
    )
    return model, {
        "hidden_states": torch.randn(1, side * side, 8),
        "encoder_hidden_states": torch.randn(1, text, 16),
        "pooled_projections": torch.randn(1, 16),
        "timestep": torch.tensor([0.5]),
        "img_ids": _places(side),
        "txt_ids": torch.zeros(text, 3),
    }


def sd3(side, heads=2):
    """Its processor is of the older kind, which calls PyTorch itself, and its text comes after the image."""
    model = diffusers.SD3Transformer2DModel(
        sample_size=side,
        patch_size=1,
        num_layers=1,
        attention_head_dim=32,
        num_attention_heads=heads,
        joint_attention_dim=16,
        caption_projection_dim=32 * heads,
        pooled_projection_dim=16,
    )
    return model, {
        "hidden_states": torch.randn(1, 16, side, side),
        "encoder_hidden_states": torch.randn(1, TEXT, 16),
        "pooled_projections": torch.randn(1, 16),
        "timestep": torch.tensor([500]),
    }


def h3(side, heads=2):
    """Its rows are text, video, and as many of audio as of text."""
    model = diffusers.MiniMaxH3Transformer3DModel(
        num_attention_heads=heads,
        attention_head_dim=32,
        hidden_size=32,
        num_layers=1,
        num_refiner_layers=1,
        ffn_dim=32,
        text_dim=16,
        time_embed_hidden_dim=16,
        time_embed_dim=16,
        rope_freq_dim=4,
    )
    tags = torch.tensor(TEXT * [1] + side * side * [0] + TEXT * [2])
    return model, {
        "hidden_states": torch.randn(1, side * side, 96),
        "audio_hidden_states": torch.randn(1, TEXT, 32),
        "encoder_hidden_states": torch.randn(1, TEXT, 16),
        "timestep": torch.tensor([0.5]),
        "timestep_indices": torch.zeros_like(tags),
        "token_tags": tags,
        "position_ids": torch.cat([torch.zeros(TEXT, 3), _places(side), torch.ones(TEXT, 3)]),
        **{f"{name}_indices": (tags == tag).nonzero()[:, 0] for tag, name in enumerate(("video", "text", "audio"))},
    }


def kandinsky(side):
    """Its visual blocks attend under a `BlockMask` of their own."""
    sizes = {"in_text_dim": 16, "in_text_dim2": 16, "time_dim": 32, "model_dim": 64, "ff_dim": 32}
    model = diffusers.Kandinsky5Transformer3DModel(
        **sizes, num_text_blocks=1, num_visual_blocks=1, attention_type="nabla"
    )
    return model, {
        "hidden_states": torch.randn(1, 2, 16, 16, 4),
        "encoder_hidden_states": torch.randn(1, TEXT, 16),
        "timestep": torch.tensor([500.0]),
        "pooled_projections": torch.randn(1, 16),
        "visual_rope_pos": [torch.arange(size) for size in (2, 8, 8)],
        "text_rope_pos": torch.arange(TEXT),
        "sparse_params": {"sta_mask": torch.eye(2, dtype=torch.bool)[None, None], "P": 0.5, "to_fractal": True},
    }


def ace_step(side):
    """Its first layer has a sliding window, which it gives to flash attention in place of a mask."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    model = diffusers.AceStepTransformer1DModel(64, 32, num_hidden_layers=2, **heads, sliding_window=4)
    return model, {
        "hidden_states": torch.randn(1, side * side, 64),
        "context_latents": torch.randn(1, side * side, 128),
        "encoder_hidden_states": torch.randn(1, TEXT, 64),
        "timestep": torch.tensor([0.5]),
        "timestep_r": torch.tensor([0.5]),
    }


def _places(side):
    return torch.cartesian_prod(torch.zeros(1), torch.arange(float(side)), torch.arange(float(side)))


def build(family, side=12, device="cpu", **options):
    """The model, and a function that runs it. Every process builds the same."""
    torch.manual_seed(0)
    model, inputs = family(side, **options)
    model.eval().to(device)
    inputs = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
    return model, torch.no_grad()(lambda: model(**inputs, return_dict=False)[0].cpu())
