"""Random H3, LTX-2 and Wan checkpoints and LoRAs, which ComfyUI's own loaders load, and timed steps on them."""

import collections
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

H3 = {
    "adaln_curve_grid": 64,
    "time_embed_dim": 16,
    "token_refiner_num_layers": 1,
}  # The pruned form that ComfyUI ships.
TINY_H3 = H3 | {"hidden_size": 256, "num_attention_heads": 6, "ffn_hidden_size": 512, "text_dim": 64}
WAN = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40}
TINY_WAN = {"dim": 256, "ffn_dim": 512, "num_heads": 2}
LTX = {"rope_type": "split", "caption_proj_before_connector": True, "connector_num_layers": 0, "caption_channels": 64}
LTX |= {"use_middle_indices_grid": True, "apply_gated_attention": True, "cross_attention_adaln": True}  # As LTX-2.3.
TINY_LTX = LTX | {"attention_head_dim": 16, "cross_attention_dim": 512, "connector_num_attention_heads": 1}
TINY_LTX |= {"audio_num_attention_heads": 4, "audio_attention_head_dim": 64, "audio_cross_attention_dim": 256}
TEXT_ROWS = 256

_BLOCK_MATRIX = re.compile(r"\w*blocks\.\d+\.(\w*attn\d?|mlp|\w*ffn?)\.(?!to_gate_logits)[\w.]+\.weight")
_FORMATS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # What the checkpoint says, and how to quantise.
    "int8": ({"format": "int8_tensorwise", "convrot": True}, {"per_channel": True, "convrot": True}),
    "fp8": ({"format": "float8_e4m3fn"}, {"scale": "recalculate"}),
    "nvfp4": ({"format": "nvfp4"}, {}),
    "mxfp8": ({"format": "mxfp8"}, {}),
    "w4a4": ({"format": "convrot_w4a4"}, {}),
    "w4a8": ({"format": "asym_w4a8_int8"}, {}),
}


def _random_weight(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Scores get a deviation of about 3, so that attention is peaked rather than an average."""
    if name == "rope.inv_freq":
        return 10000 ** -(torch.arange(shape[0]) / shape[0])
    normal = torch.randn(shape, generator=generator, device=generator.device)
    if name.endswith(("q_norm.weight", "k_norm.weight", "norm_q.weight", "norm_k.weight")):
        return 3**0.5 + normal / 10
    if len(shape) == 1 and name.endswith("weight"):
        return (normal / 2).exp() / 2
    return normal * (shape[1:].numel() if len(shape) > 1 else shape[0]) ** -0.5


def _stored(name: str, weight: Tensor, weights: str) -> dict[str, Tensor]:
    from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

    if weights not in _FORMATS or weight.ndim != 2 or not _BLOCK_MATRIX.fullmatch(name):
        return {name: weight.bfloat16() if weight.ndim == 2 else weight}
    description, options = _FORMATS[weights]
    layout = QUANT_ALGOS[description["format"]]["comfy_tensor_layout"]
    text = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
    tensors: dict[str, Tensor] = QuantizedTensor.from_float(weight.bfloat16(), layout, **options).state_dict(name)
    return tensors | {name.removesuffix("weight") + "comfy_quant": text}


def _load(kind: type, sizes: dict[str, Any], blocks: int, weights: str, options: dict[str, Any]) -> Any:
    """Blocks after the third repeat the first three, which saves making them."""
    import comfy.model_management
    import comfy.ops
    import comfy.sd

    empty = {"device": "meta", "dtype": torch.bfloat16, "operations": comfy.ops.fp8_ops}
    network = kind(**sizes, num_layers=min(blocks, 3), **empty)
    generator = torch.Generator(comfy.model_management.get_torch_device()).manual_seed(0)
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    for name, layer in network.named_modules():  # Under dynamic VRAM a linear layer starts with no tensors.
        if isinstance(layer, torch.nn.Linear) and layer.weight is None:
            shapes[f"{name}.weight"] = torch.Size((layer.out_features, layer.in_features))
            shapes |= {f"{name}.bias": torch.Size((layer.out_features,))} if layer.comfy_need_lazy_init_bias else {}
    state: dict[str, Tensor] = {}
    for name, shape in shapes.items():
        stored = _stored(name, _random_weight(name, shape, generator), weights)
        state |= {key: tensor.cpu() for key, tensor in stored.items()}
    for block in range(3, blocks):
        like = f"blocks.{block % 3}."
        state |= {f"blocks.{block}.{key[len(like) :]}": value for key, value in state.items() if key.startswith(like)}
    compute_dtype = options.pop("compute_dtype", torch.bfloat16)  # On a CPU, ComfyUI would always choose float32.
    with mock.patch.object(comfy.model_management, "unet_manual_cast", return_value=compute_dtype):
        metadata = {"config": json.dumps({"transformer": sizes})}
        return comfy.sd.load_diffusion_model_state_dict(state, {"dtype": compute_dtype} | options, metadata)


def random_h3(sizes: dict[str, Any], blocks: int, weights: str, **options: Any) -> Any:
    from comfy.ldm.minimax.model import MiniMaxH3Model

    return _load(MiniMaxH3Model, sizes, blocks, weights, options)


def random_ltx(sizes: dict[str, Any], blocks: int, weights: str, **options: Any) -> Any:
    from comfy.ldm.lightricks.av_model import LTXAVModel

    return _load(LTXAVModel, sizes, blocks, weights, options)


def random_wan(sizes: dict[str, Any], blocks: int, weights: str, **options: Any) -> Any:
    from comfy.ldm.wan.model import WanModel

    return _load(WanModel, sizes, blocks, weights, options)


def with_lora(model: Any, rank: int, bypass: bool = False) -> Any:
    """A LoRA on every matrix of every block."""
    import comfy.sd

    generator = torch.Generator().manual_seed(3)
    pairs: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
    lora = {}
    for name, layer in model.model.diffusion_model.named_modules():
        if _BLOCK_MATRIX.fullmatch(f"{name}.weight") and hasattr(layer, "in_features"):
            size = outputs, inputs = layer.out_features, layer.in_features
            if size not in pairs:
                up, down = (torch.randn(shape, generator=generator) for shape in ((outputs, rank), (rank, inputs)))
                pairs[size] = (up * 0.3 * rank**-0.5).bfloat16(), (down * inputs**-0.5).bfloat16()
            for side, matrix in zip(("up", "down"), pairs[size], strict=True):
                lora[f"diffusion_model.{name}.lora_{side}.weight"] = matrix.clone()
    load = comfy.sd.load_bypass_lora_for_models if bypass else comfy.sd.load_lora_for_models
    return load(model, None, lora, 1.0, 0.0)[0]


class Inputs(NamedTuple):
    latent: Any
    conditionings: list[Any]  # The positive and the negative.
    mask: Any = None


def _guides(video: Tensor, count: int) -> tuple[Tensor, dict[str, Any]]:
    """LTX-2's mask and conditioning, if the last frames of this latent are guides at 0.7, as in its templates."""
    from comfy.ldm.lightricks.symmetric_patchifier import SymmetricPatchifier, latent_to_pixel_coords

    mask = torch.ones(1, 1, *video.shape[2:])
    mask[:, :, -count:] = 0.3
    _, positions = SymmetricPatchifier(1, start_end=True).patchify(video[:, :, -count:])
    entry = {"pre_filter_count": video.shape[3:].numel(), "strength": 0.7, "latent_shape": [1, *video.shape[3:]]}
    keyframes = latent_to_pixel_coords(positions, (8, 32, 32), causal_fix=True)
    return mask, {"keyframe_idxs": keyframes, "guide_attention_entries": [entry] * count}


def inputs(model: Any, width: int, height: int, frames: int, guides: int = 0) -> Inputs:
    from comfy.nested_tensor import NestedTensor

    network, mask = model.model.diffusion_model, None
    more: dict[str, Any] = {}
    if hasattr(network, "condition_proj"):
        video = torch.zeros(1, 24, (frames - 5) // 17 * 5 + 2, height // 16, width // 16)
        latent = NestedTensor((video, torch.zeros(1, 32, 2, round(frames * 40 / 24))))
        text_width = network.condition_proj.in_features
    elif hasattr(network, "audio_inner_dim"):
        video = torch.zeros(1, 128, (frames + 7) // 8 + guides, height // 32, width // 32)
        latent = NestedTensor((video, torch.zeros(1, 8, frames, 16)))
        text_width = network.inner_dim + network.audio_inner_dim
        mask, more = _guides(video, guides) if guides else (None, {})
    else:
        latent, text_width = torch.zeros(1, 16, (frames + 3) // 4, height // 8, width // 8), network.text_dim
    texts = torch.randn(2, 1, TEXT_ROWS, text_width, generator=torch.Generator().manual_seed(1))
    return Inputs(latent, [[[text, more]] for text in texts], mask)


def sample(model: Any, width: int, height: int, frames: int, steps: int, cfg: float = 1.0, guides: int = 0) -> Tensor:
    """The video latent, from fixed noise and text, on the sampler and schedule of H3's own templates."""
    import comfy.sample

    latent, conditionings, mask = inputs(model, width, height, frames, guides)
    noise = comfy.sample.prepare_noise(latent, seed=2)
    arguments = (steps, cfg, "res_multistep", "simple", *conditionings, latent)
    samples = comfy.sample.sample(model, noise, *arguments, noise_mask=mask, disable_pbar=True, seed=2)
    result: Tensor = samples.unbind()[0] if samples.is_nested else samples
    return result.float().cpu()


@contextmanager
def sparse_inputs(density: float) -> Iterator[dict[str, float]]:
    """The node's inputs for sparse attention in every step. Random weights give no useful density, so it is fixed."""
    import keel_attention

    sparse = keel_attention.Sparse
    with mock.patch.object(keel_attention, "Sparse", lambda tolerance, **more: sparse(density=density, **more)):
        yield {"sparse_tolerance": 0.05 if density < 1 else 0, "dense_first_steps": 0}


class Measured(NamedTuple):
    latent: Tensor
    seconds: list[float]  # Of each evaluation of the model.
    host_seconds: list[float]  # Until its last kernel was queued.
    peak: int  # Everything that PyTorch and the model compiler held beside the loaded weights.
    planned: int  # The model compiler's part of that.


def measure(model: Any, size: tuple[int, int, int], steps: int, guides: int = 0) -> Measured:
    import comfy.model_management
    import comfy.model_prefetch
    from comfy.patcher_extension import WrappersMP

    on_gpu = model.load_device.type == "cuda"
    memory: Any = torch.cuda.memory_stats if on_gpu else lambda: collections.defaultdict(int)
    seconds, host_seconds, held = [], [], {}

    def loaded(executor: Any, *arguments: Any, **options: Any) -> Any:
        prepared = executor(*arguments, **options)
        comfy.model_management.soft_empty_cache()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        held["weights"] = memory()["allocated_bytes.all.current"]
        return prepared

    def timed(executor: Any, *arguments: Any, **options: Any) -> Any:
        getattr(torch, model.load_device.type).synchronize()
        start = time.perf_counter()
        out = executor(*arguments, **options)
        host_seconds.append(time.perf_counter() - start)
        getattr(torch, model.load_device.type).synchronize()
        seconds.append(time.perf_counter() - start)
        return out

    model.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, "benchmark", loaded)
    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "benchmark", timed)
    latent = sample(model, *size, steps, guides=guides)
    planned = sum(plan.physical_bytes for plan in getattr(comfy.model_prefetch, "MALLOC_GRAPHS", {}).values())
    peak = memory()["allocated_bytes.all.peak"] - held["weights"] + planned
    return Measured(latent, seconds, host_seconds, peak, planned)
