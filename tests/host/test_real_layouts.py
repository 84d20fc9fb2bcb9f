"""Which rows stay exact in a real ComfyUI's own models, through its sampler."""

import importlib

import pytest
import torch

TEXT = 7
FLUX = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 64, "hidden_size": 128}
FLUX |= {"mlp_ratio": 1.0, "num_heads": 1, "depth": 1, "depth_single_blocks": 1, "axes_dim": [16, 56, 56]}
FLUX |= {"theta": 10000, "qkv_bias": True, "guidance_embed": False}
HUNYUAN = FLUX | {"patch_size": [1, 2, 2], "vision_in_dim": None}
HUNYUAN |= dict.fromkeys(("byt5", "meanflow", "use_cond_type_embedding", "meanflow_sum"), False)
QWEN = {"num_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 64}
LTX = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 128, "cross_attention_dim": 128}
LTX |= {"caption_channels": 64}


@pytest.fixture
def render(comfyui_path, comfy, patch, shown):
    """One step, late enough to be sparse under the default `dense_first_steps`. Gives its audit."""
    import keel_attention

    supported, sampling = map(importlib.import_module, ("comfy.supported_models", "comfy.sample"))

    @torch.inference_mode()
    def run(family, sizes, latent, text, **options):
        config = getattr(supported, family)(sizes)
        config.unet_config |= sizes
        config.set_inference_dtype(torch.float32, None)
        network, cpu = config.get_model({}), torch.device("cpu")
        for weight in network.diffusion_model.state_dict().values():
            weight.normal_(std=weight.shape[-1] ** -0.5)
        model = patch(model=comfy.model_patcher.ModelPatcher(network, cpu, cpu), sparse_tolerance=0.05)
        euler, sigmas = comfy.samplers.sampler_object("euler"), torch.tensor([0.3, 0.0])
        with keel_attention.audit() as calls:
            sampling.sample_custom(model, latent, 1.0, euler, sigmas, text, text, latent, disable_pbar=True, **options)
        return calls

    torch.manual_seed(0)
    return run


@pytest.mark.parametrize(
    ("family", "sizes", "shape"),
    [
        ("FluxSchnell", FLUX | {"patch_size": 2, "txt_ids_dims": []}, (1, 16, 16, 16)),
        ("HunyuanVideo", HUNYUAN, (1, 16, 1, 16, 16)),
        ("QwenImage", QWEN, (1, 16, 1, 16, 16)),
    ],
    ids=["Flux", "HunyuanVideo", "Qwen"],
)
def test_a_joint_models_text_is_exact_in_each_block(render, asked, family, sizes, shape):
    text = [[torch.randn(1, TEXT, 64), {"pooled_output": torch.randn(1, 768)}]]
    calls = render(family, sizes, torch.randn(shape), text)
    assert sum(call.shape.keys == TEXT + 64 and call.backend == "int8" for call in calls) == 2
    assert [set(sparse.exact_rows) for sparse in asked[-2:]] == [{(0, TEXT)}] * 2


@pytest.mark.parametrize(("strength", "queries"), [(0.7, 4096), (1.0, 4352)])
def test_ltx_with_a_guide_is_sparse_and_the_guide_exact(render, asked, shown, strength, queries):
    nodes = importlib.import_module("comfy_extras.nodes_lt")
    text, video, guide = (
        [[torch.randn(1, TEXT, 64), {"attention_mask": torch.ones(1, TEXT, dtype=torch.long)}]],
        torch.randn(1, 128, 16, 16, 16),
        torch.randn(1, 128, 1, 16, 16),
    )
    text, _, latent, mask = nodes.LTXVAddGuide.append_keyframe(
        text, text, 0, video, torch.ones(1, 1, 16, 1, 1), guide, strength, (8, 32, 32)
    )
    text, _ = nodes._append_guide_attention_entry(text, text, 256, [1, 16, 16], strength)
    main = render("LTXV", LTX, latent, text, noise_mask=mask)[0]
    assert (main.shape.queries, main.shape.keys, main.backend, main.reason) == (queries, 4352, "int8", None)
    assert [sparse.exact_rows for sparse in asked] == [((4096, 4352),)]
    assert "on sparse INT8" in shown["7"] and "stayed" not in shown["7"]
