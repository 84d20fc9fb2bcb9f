"""Small H3, LTX-2 and Wan models, made and run alike on the stand-in and on a real ComfyUI."""

import sys
import weakref
from contextlib import ExitStack
from types import FunctionType, SimpleNamespace
from unittest import mock

import hosting
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TEXT_ROWS = 12
QUANTISING = {"int8_tensorwise": {"per_channel": True}, "float8_e4m3fn": {"scale": "recalculate"}}


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class VideoModel(torch.nn.Module):
    """What ComfyUI wraps round a network, with the inputs of one evaluation."""

    HOSTS_ESTIMATE = 123e9

    def __init__(self, network, dtype, latent, text_width):
        super().__init__()
        self.diffusion_model, self.dtype, self.latent = network.requires_grad_(False), dtype, latent
        self.text = normal(1, TEXT_ROWS, text_width, seed=1).to(dtype)
        self.timestep, self.inputs = torch.tensor([700.0]), {}
        for seed, (name, weight) in enumerate([*network.named_parameters(), *network.named_buffers()]):
            is_gain = weight.ndim == 1 and name.endswith("weight")
            values = normal(*weight.shape, seed=seed)
            values = (values / 2).exp() if is_gain else values * weight.shape[-1] ** -0.5
            weight.data = values.bfloat16().to(torch.float32 if name.endswith("t_table") else dtype)

    def get_dtype_inference(self):
        return self.dtype

    def memory_required(self, _shape):
        return self.HOSTS_ESTIMATE

    def blocks(self):
        return getattr(self.diffusion_model, "blocks", None) or self.diffusion_model.transformer_blocks

    def matrices(self):
        layers = self.blocks().named_modules()
        return [layer for name, layer in layers if hasattr(layer, "in_features") and "adaln" not in name]


def _operations(dtype, quantised):
    import comfy.ops

    return comfy.ops.mixed_precision_ops({}, dtype) if quantised else comfy.ops.manual_cast


def _patcher(model, weights):
    from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

    for layer in model.matrices() if weights else ():
        layer.quant_format, layer.layout_type = weights, QUANT_ALGOS[weights]["comfy_tensor_layout"]
        vars(layer)["weight"] = QuantizedTensor.from_float(layer.weight.data, layer.layout_type, **QUANTISING[weights])
    return hosting.new_model(module=model)


def _with_weights(network):
    """The host's layers for quantised checkpoints get their weights only when one is loaded."""
    for layer in network.modules():
        if hasattr(layer, "out_features") and not hasattr(layer, "weight"):
            layer.weight = torch.nn.Parameter(torch.empty(layer.out_features, layer.in_features))
    return network


def h3(dtype=torch.float32, weights=None, frames=7, width=64, heads=4, blocks=2, **more):
    from comfy.ldm.minimax import model

    sizes = {
        "hidden_size": width,
        "num_layers": blocks,
        "num_attention_heads": heads,
        "ffn_hidden_size": 8 * width // 3,
    }
    sizes |= {"token_refiner_num_layers": 0, "text_dim": 8, "adaln_curve_grid": 4, "time_embed_dim": 8}
    kind = model.MiniMaxH3ImageModel if "pdd_sigmas" in more else model.MiniMaxH3Model
    network = kind(**sizes, operations=_operations(dtype, weights), **more)
    video = normal(1, 24, frames, 16, 16).to(dtype)
    latent = video if "pdd_sigmas" in more else [video, normal(1, 32, 2, 10).to(dtype)]
    return _patcher(VideoModel(_with_weights(network), dtype, latent, width), weights)


def wan(dtype=torch.float32, weights=None, frames=7, heads=2, blocks=2, batch=1, **more):
    from comfy.ldm.wan import model

    sizes = {"dim": 128 * heads, "ffn_dim": 344 * heads, "num_heads": heads, "num_layers": blocks, "text_dim": 8}
    network = getattr(model, more.pop("kind", "WanModel"))(**sizes, operations=_operations(dtype, weights), **more)
    video = VideoModel(_with_weights(network), dtype, normal(batch, 16, frames, 16, 16).to(dtype), 8)
    video.text, video.timestep = video.text.repeat(batch, 1, 1), video.timestep.repeat(batch)
    return _patcher(video, weights)


def ltx(dtype=torch.float32, weights=None, frames=5, heads=4, blocks=2, batch=1, guide=False, **more):
    """With `guide`, the last frame is a guide of less than full strength, and each frame has its own timestep."""
    from comfy.ldm.lightricks.av_model import LTXAVModel

    wide, narrow = 64 * heads, 32 * heads
    sizes = {"num_attention_heads": heads, "attention_head_dim": 64, "cross_attention_dim": wide, "num_layers": blocks}
    sizes |= {"audio_num_attention_heads": heads, "audio_attention_head_dim": 32, "audio_cross_attention_dim": narrow}
    sizes |= {"caption_proj_before_connector": True, "caption_channels": 8, "rope_type": "split"}
    sizes |= {"connector_num_layers": 0, "connector_num_attention_heads": 1}
    network = LTXAVModel(**sizes, operations=_operations(dtype, weights), **more)
    latent = [normal(batch, 128, frames, 8, 8).to(dtype), normal(batch, 8, 10, 16).to(dtype)]
    video = VideoModel(_with_weights(network), dtype, latent, wide + narrow)
    video.text, video.timestep = video.text.repeat(batch, 1, 1), (torch.full((batch,), 0.7),) * 2
    if guide:
        mask = torch.ones(batch, 1, frames, 8, 8)
        mask[:, :, -1] = 0.3
        video.timestep = (0.7 * mask.view(batch, -1, 1), video.timestep[1])
        video.inputs = {"denoise_mask": mask, "keyframe_idxs": normal(batch, 3, 64, 2).abs().long()}
        video.inputs["guide_attention_entries"] = [{"pre_filter_count": 64, "strength": 0.7}]
    return _patcher(video, weights)


def sample(patcher, sampler, shape, conditioning=None, mask=None, **model_options):
    """Call `sampler` with a run's `transformer_options`, inside every node's sampling wrapper."""
    from comfy.patcher_extension import CallbacksMP, WrapperExecutor, WrappersMP

    options = {"transformer_options": dict(patcher.model_options["transformer_options"]), **model_options}
    conds = {"positive": [{"cross_attn": patcher.model.text, **(conditioning or {})}], "negative": None}
    guider = SimpleNamespace(model_patcher=patcher, model_options=options, conds=conds)

    def load_and_sample(_noise, latent_shapes, denoise_mask):
        with ExitStack() as patches:
            for name, patch in patcher.object_patches.items():
                owner, _, attribute = name.rpartition(".")
                patches.enter_context(mock.patch.object(patcher.model.get_submodule(owner), attribute, patch))
            for callback in patcher.get_all_callbacks(CallbacksMP.ON_PRE_RUN):
                callback(patcher)
            return sampler(options["transformer_options"])

    wrappers = patcher.get_all_wrappers(WrappersMP.OUTER_SAMPLE)
    with torch.inference_mode():
        return WrapperExecutor.new_class_executor(load_and_sample, guider, wrappers).execute(
            None, latent_shapes=[shape], denoise_mask=mask
        )


def evaluate(patcher, step=None, outputs=slice(None), **inputs):
    """The network's outputs for one evaluation, in one flat tensor. `step` adds to its `transformer_options`."""
    model = patcher.model

    def sampler(options):
        arguments = (model.latent, model.timestep, model.text)
        out = model.diffusion_model(*arguments, transformer_options=options | (step or {}), **model.inputs, **inputs)
        return torch.cat([tensor.flatten().float() for tensor in tree_leaves(out)[outputs]])

    return sample(
        patcher, sampler, tree_leaves(model.latent)[0].shape, inputs | model.inputs, model.inputs.get("denoise_mask")
    )


def as_the_hosts(module, forward):
    """Give the module a class of the host's own with this forward, as a later ComfyUI would."""
    home = vars(sys.modules[type(module).__module__])
    forward = FunctionType(forward.__code__, home, None, forward.__defaults__, forward.__closure__)
    module.__class__ = type("Later", (type(module),), {"forward": forward, "__module__": home["__name__"]})


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


class PeakMemory(TorchDispatchMode):
    """The most bytes that were alive at once, of the tensors that operators returned."""

    def __init__(self):
        super().__init__()
        self.peak, self._alive = 0, {}

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        out = operator(*arguments, **(options or {}))
        given = {id(x.untyped_storage()) for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(out) if isinstance(x, torch.Tensor)):
            if id(storage) not in given:
                self._alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, id(storage), None)
        self.peak = max(self.peak, sum(self._alive.values()))
        return out
