"""Streaming under a real ComfyUI's own loaders, LoRAs, offloading and sampler."""

import importlib
from unittest import mock

import pytest
import torch
from comfy_server import ROOT
from video_models import distance


@pytest.fixture
def models(comfyui_path, comfy, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    with torch.inference_mode():
        yield importlib.import_module("streaming_models")


def sampled(models, patch, model, mode, **options):
    return models.sample(patch("pytorch attention", model, low_memory=mode), 64, 64, 22, steps=1, **options)


@pytest.mark.parametrize("lora", ["merged", "offloaded", "bypassed"])
@pytest.mark.parametrize("weights", ["bf16", "int8", "fp8", "nvfp4", "mxfp8", "w4a4", "w4a8"])
def test_each_format_that_comfyui_loads_agrees_in_float32(comfy, models, patch, shown, weights, lora):
    sizes = models.TINY_H3 | {"num_attention_heads": 2, "ffn_hidden_size": 256}
    model = models.with_lora(models.random_h3(sizes, 1, weights, compute_dtype=torch.float32), 4, lora == "bypassed")
    load = comfy.model_management.LoadedModel.model_load

    def load_nothing(loaded, _room, **options):
        return load(loaded, 0.1 if lora == "offloaded" else 0, **options)

    with mock.patch.object(comfy.model_management.LoadedModel, "model_load", load_nothing):
        whole, streamed = (sampled(models, patch, model, mode) for mode in ("off", "on"))
    assert bool(model.model.diffusion_model.blocks[0].mlp.fc1.weight_function) == (lora == "offloaded")
    assert distance(streamed, whole) < 1e-5
    assert "blocks are streamed" in shown["7"] and "left whole" not in shown["7"]
    assert ("cannot be cut" in shown["7"]) == (weights == "w4a8" and lora != "offloaded")


def test_nvfp4s_own_product_takes_a_scale_for_each_chunk_and_is_no_worse(comfy, models, patch, monkeypatch):
    emulated = sampled(models, patch, models.random_h3(models.TINY_H3, 1, "nvfp4", compute_dtype=torch.float32), "off")
    monkeypatch.setattr(comfy.model_management, "supports_nvfp4_compute", lambda _device: True)
    # The CPU has no such product. When it fails, comfy-kitchen multiplies the same quantised operands as floats.
    monkeypatch.setattr(comfy.quant_ops.ck, "scaled_mm_nvfp4", mock.Mock(side_effect=RuntimeError))
    model = models.random_h3(models.TINY_H3, 1, "nvfp4", compute_dtype=torch.float32)
    whole, streamed = (distance(sampled(models, patch, model, mode), emulated) for mode in ("off", "on"))
    assert 0.9 * whole < streamed < 1.1 * whole and whole > 1e-3


def test_wan_with_guidance(models, patch, shown):
    model = models.with_lora(models.random_wan(models.TINY_WAN, 1, "fp8", compute_dtype=torch.float32), 4)
    whole, streamed = (sampled(models, patch, model, mode, cfg=3.0) for mode in ("off", "on"))
    assert distance(streamed, whole) < 1e-5
    assert "blocks are streamed" in shown["7"] and "left whole" not in shown["7"]


def test_ltx_with_guides(models, patch, shown):
    model = models.with_lora(models.random_ltx(models.TINY_LTX, 1, "fp8", compute_dtype=torch.float32), 4)
    whole, streamed = (sampled(models, patch, model, mode, cfg=3.0, guides=2) for mode in ("off", "on"))
    assert distance(streamed, whole) < 1e-5
    assert "blocks are streamed" in shown["7"] and "left whole" not in shown["7"]


def test_a_latent_whose_frames_will_not_fit_is_saved_for_load_latent(
    comfy, models, patch, shown, monkeypatch, tmp_path
):
    import nodes

    for folder in ("output", "input"):
        monkeypatch.setattr(f"folder_paths.{folder}_directory", str(tmp_path))
    monkeypatch.setattr(comfy.model_management, "get_total_memory", lambda *_, **__: 6_000_000_000)
    model = models.random_h3(models.TINY_H3, 1, "bf16")
    video = sampled(models, patch, model, "auto")
    assert "saved as output/latents/keel_video_00001_.latent and output/latents/keel_audio_00001_.latent" in shown["7"]
    assert nodes.LoadLatent().load("latents/keel_video_00001_.latent")[0]["samples"].equal(video)
    assert nodes.LoadLatent().load("latents/keel_audio_00001_.latent")[0]["samples"].shape == (1, 32, 2, 37)

    monkeypatch.setattr(comfy.utils, "save_torch_file", mock.Mock(side_effect=OSError(28, "No space left on device")))
    assert sampled(models, patch, model, "auto").equal(video)
    assert "The latent could not be saved: No space left on device" in shown["7"]


def test_the_hosts_planner_asks_for_less(comfy, models, patch):
    model, loading = models.random_h3(models.TINY_H3, 1, "bf16"), comfy.model_management
    with mock.patch.object(loading, "load_models_gpu", wraps=loading.load_models_gpu) as load:
        for mode in ("off", "on"):
            sampled(models, patch, model, mode)
    whole, streamed = (call.kwargs["minimum_memory_required"] for call in load.call_args_list)
    assert streamed < whole / 2
