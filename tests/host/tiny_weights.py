"""A plugin that writes tiny random model files, under any template's names, for a real ComfyUI's stock loaders.

The diffusion models and LoRAs are ComfyUI's own code, detected and loaded as usual. ComfyUI fixes the sizes of text
encoders and VAEs, so their loaders get stand-ins that keep the shapes.
"""

import json
import runpy
from pathlib import Path

import comfy.sd
import comfy.supported_models
import folder_paths
import torch
from aiohttp import web
from safetensors.torch import load_file, save_file
from server import PromptServer

NODE_CLASS_MAPPINGS = {}
h3_step = runpy.run_path(str(Path(__file__).resolve().parents[2] / "benchmarks" / "h3_step.py"))
WAN = {"model_type": "t2v", "dim": 256, "ffn_dim": 256, "num_heads": 2, "num_layers": 2}
LTX = {
    **{"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 128, "cross_attention_dim": 256},
    **{"audio_num_attention_heads": 2, "audio_attention_head_dim": 64, "audio_cross_attention_dim": 128},
    **{"caption_channels": 64, "connector_num_attention_heads": 1, "connector_num_layers": 1, "rope_type": "split"},
    **{"use_middle_indices_grid": True, "apply_gated_attention": True, "cross_attention_adaln": True},
}
TEXT_WIDTHS = {"minimax": h3_step["TINY"]["text_dim"], "umt5": 4096, "gemma": 2 * LTX["caption_channels"]}
LORA_LAYERS = {"minimax": ("blocks.0.attn.out_proj", 256, 128), "wan": ("blocks.0.self_attn.o", 256, 256)}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def random_weights(family, sizes):
    config = family(sizes)
    config.unet_config |= sizes
    config.set_inference_dtype(torch.float32, None)
    weights = config.get_model({}, device=torch.device("cpu")).diffusion_model.state_dict()
    generator = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.normal_(mean=float(is_gain), std=weight.shape[-1] ** -0.5, generator=generator)
    return weights


def contents(directory, name):
    """A VAE's file holds its channels, and a video VAE's also its strides in time and space."""
    if directory == "text_encoders":
        return {"width": torch.tensor(next(width for part, width in TEXT_WIDTHS.items() if part in name))}
    if directory == "vae":
        return {"shape": torch.tensor([32] if "audio" in name else [24, 4, 16] if "minimax" in name else [16, 4, 8])}
    if directory == "loras":
        layer, inputs, outputs = next(its for part, its in LORA_LAYERS.items() if part in name)
        down, up = (f"diffusion_model.{layer}.lora_{half}.weight" for half in ("down", "up"))
        return {down: noise(4, inputs) / 20, up: noise(outputs, 4) / 20}
    if directory == "checkpoints":
        model = random_weights(comfy.supported_models.LTXAV, LTX)
        vaes = {"vae.shape": torch.tensor([128, 8, 32]), "audio_vae.shape": torch.tensor([8])}
        return {f"model.diffusion_model.{key}": weight for key, weight in model.items()} | vaes
    if "wan" in name:
        return random_weights(comfy.supported_models.WAN21_T2V, WAN)
    sizes = h3_step["TINY"] | {"gate_compress": "fasth3" in name}
    return h3_step["random_h3"](2, sizes).model.diffusion_model.state_dict()


@PromptServer.instance.routes.post("/test/weights")
async def write_weights(request):
    for directory, name in await request.json():
        if not (path := Path(folder_paths.models_dir, directory, name)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            config = {"config": json.dumps({"transformer": LTX})} if directory == "checkpoints" else None
            save_file(contents(directory, name), path, config)
    return web.Response()


class TextEncoder:
    def __init__(self, ckpt_paths, **_options):
        self._width = int(load_file(ckpt_paths[0])["width"])

    def tokenize(self, text, **_references):
        return text

    def encode_from_tokens_scheduled(self, _tokens):
        return [[noise(1, 16, self._width), {}]]


class Vae:
    """Leaves the last video latent that it decoded in the server's folder."""

    audio_sample_rate = output_sample_rate = 16000
    latent_frequency_bins = 16

    def __init__(self, sd, **_options):
        (shape,) = sd.values()
        self.latent_channels, *self._strides = shape.tolist()
        self.downscale_index_formula = (*self._strides, *self._strides[1:])
        self.first_stage_model = self.patcher = self

    def throw_exception_if_invalid(self):
        pass

    def num_of_latents_from_frames(self, frames, _rate):
        return frames

    def temporal_compression_decode(self):
        return self._strides[0]

    def spacial_compression_decode(self):
        return self._strides[1]

    def encode(self, pixels):
        (time, space), (frames, height, width, _) = self._strides, pixels.shape
        size = ((frames - 1) // time + 1, height // space, width // space)
        colours = torch.nn.functional.adaptive_avg_pool3d(pixels.movedim(-1, 0), size)
        return torch.einsum("cr,rthw->cthw", noise(self.latent_channels, 3), colours)[None]

    def decode(self, latent, **_tiles):
        if not self._strides:
            return latent.flatten()[:1024].tanh().repeat(8)[None, :, None].repeat(1, 1, 2)
        torch.save(latent, Path(folder_paths.base_path, "decoded.pt"))
        (time, space), (frames, height, width) = self._strides, latent.shape[2:]
        size = ((frames - 1) * time + 1, height * space, width * space)
        return torch.nn.functional.interpolate(latent[:, :3].float(), size).sigmoid().movedim(1, -1)

    decode_tiled = decode


comfy.sd.load_clip, comfy.sd.VAE = TextEncoder, Vae
