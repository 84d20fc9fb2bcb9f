"""Calls the host's layers many times on one transfer of their weights, and on some of their outputs only.

A layer is never replaced. For a while its attributes are, so its own forward still picks the matrix product, and a
bypass LoRA that wraps that forward still runs.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.quant_ops
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ..host import compiler

_BYPASS_HOOK = "comfy.weight_adapter.bypass.BypassForwardHook"
_LORA = "comfy.weight_adapter.lora.LoRAAdapter"
_INT8 = "TensorWiseINT8Layout"
# For each layout that can be cut by outputs: the parameters that may have a row for each, and the rows of a tile.
_CUTS: dict[str, tuple[tuple[str, ...], int]] = {
    _INT8: (("scale",), 1),
    "TensorCoreFP8Layout": ((), 1),
    "TensorCoreFP8E4M3Layout": ((), 1),
    "TensorCoreFP8E5M2Layout": ((), 1),
    "TensorCoreNVFP4Layout": (("block_scale",), 128),
    "TensorCoreMXFP8Layout": (("scale",), 128),
    "TensorCoreConvRotW4A4Layout": (("scale",), 1),
}
_REORDERED = ("transposed", "tiled")
# What makes the host fetch or patch a weight when its layer is called.
_PAGING = ("_v", "_prefetch", "weight_lowvram_function", "bias_lowvram_function")


def class_path(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def is_linear(module: torch.nn.Module) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features") and not module._modules


def _is_int8(layer: Any) -> bool:
    return isinstance(layer.weight, QuantizedTensor) and layer.weight._layout_cls == _INT8


def _is_slowed(layer: Any) -> bool:
    """Whether the host multiplies the layer's weight dequantised."""
    return any(getattr(layer, flag, False) for flag in ("_full_precision_mm", "comfy_force_cast_weights"))


def has_kernels(device: torch.device) -> bool:
    """Whether comfy-kitchen's own run. ComfyUI turns them off under a torch older than cu130."""
    cuda = comfy.quant_ops.ck.list_backends().get("cuda", {})
    return device.type == "cuda" and bool(cuda.get("available")) and not cuda.get("disabled")


def feed_forward_bytes(up: Any, down: Any, itemsize: int, quantised: bool, kernels: bool) -> float:
    """What a row takes between two layers. An INT8 layer makes the activation in 8 bits, and an fp8 one copies it."""
    activation = itemsize
    if quantised and getattr(down, "weight", None) is not None and not _is_slowed(down):
        if _is_int8(down) and not kernels:  # The product is kept in int32, in scaled pieces, and joined.
            return float(up.out_features * (4.5 + 2 * itemsize))
        activation = 1 if _is_int8(down) else itemsize + _quantises_input_by_tensor(down)
    return float(up.out_features * itemsize + down.in_features * activation)


def bypass_hooks(layer: Any) -> list[Any] | None:
    """The host's bypass LoRAs on a layer. None if something else has replaced its forward."""
    hooks, forward = [], layer.forward
    while class_path(getattr(forward, "__self__", None)) == _BYPASS_HOOK:
        hooks.append(forward.__self__)
        forward = forward.__self__.original_forward
    return hooks if forward == MethodType(type(layer).forward, layer) else None


def _entries(hook: Any) -> list[tuple[Any, float, tuple[int, int, int] | None]]:
    """Each adapter, its strength, and the axis, start and size of the slice that it covers, if not all."""
    return list(getattr(hook, "entries", None) or [(hook.adapter, hook.multiplier, None)])


def resident_attributes(layer: Any, weight: Tensor | None, bias: Tensor | None) -> dict[str, Any]:
    """A layer's attributes, were these its weights, on the device and with every patch merged."""
    kept = {name: value for name, value in vars(layer).items() if name not in _PAGING}
    return kept | {"weight": weight, "bias": bias, "weight_function": [], "bias_function": []}


@contextmanager
def _with_attributes(owner: Any, attributes: dict[str, Any]) -> Iterator[None]:
    earlier, owner.__dict__ = owner.__dict__, attributes
    try:
        with compiler.outliving_errors(attributes):
            yield
    finally:
        owner.__dict__ = earlier


def _is_gguf(layer: Any) -> bool:
    return hasattr(layer, "is_ggml_quantized")


def _can_hold(layer: Any) -> bool:
    return (type(layer).__module__ == "comfy.ops" or _is_gguf(layer)) and getattr(layer, "weight", None) is not None


def _quantises_input_by_tensor(layer: Any) -> bool:
    """Whether the layer's product is in fp8 or fp4, where one scale serves the whole input."""
    if isinstance(layer, comfy.ops.fp8_ops.Linear):
        return bool(layer.weight.dtype == torch.float8_e4m3fn)
    algorithm = comfy.quant_ops.QUANT_ALGOS.get(getattr(layer, "quant_format", None))
    return algorithm is not None and algorithm.get("quantize_input", True)


def _cast(layer: Any, like: Tensor) -> dict[str, Any]:
    """The layer's attributes with the weights that its forward would have cast for an input like this."""
    if _is_gguf(layer) and layer.is_ggml_quantized():
        return resident_attributes(layer, *layer.cast_bias_weight(like))
    prefetched = hasattr(layer, "_prefetch")
    fast = not (_is_slowed(layer) or layer.weight_function or layer.bias_function)
    options: dict[str, Any] = {"dtype": like.dtype, "compute_dtype": like.dtype}
    if fast and isinstance(layer.weight, QuantizedTensor):
        options |= {"dtype": layer.weight.dtype, "want_requant": True}
    elif fast and _quantises_input_by_tensor(layer):
        merge_dtype = comfy.model_management.lora_compute_dtype(like.device)
        options = {"dtype": layer.weight.dtype, "compute_dtype": merge_dtype, "want_requant": True}

    def own(tensor: Tensor | None, stored: Tensor | None) -> Tensor | None:
        """What was transferred lies in a buffer that the host will use again: if prefetched, only after the block."""
        if isinstance(tensor, QuantizedTensor) and not fast and _quantises_input_by_tensor(layer):
            return tensor.dequantize()  # Once, where the product would do it for each chunk.
        if tensor is None or stored is None or prefetched:
            return tensor
        return tensor if tensor.data_ptr() == stored.data_ptr() else tensor.clone()

    with comfy.ops.CastBiasWeightContext(
        layer, device=like.device, bias_dtype=like.dtype, offloadable=True, **options
    ) as (weight, bias):
        attributes = resident_attributes(layer, own(weight, layer.weight), None)
        attributes["bias"] = own(bias, layer.bias)
    if not fast:
        attributes["layout_type"] = None  # Or the layer would take the merged patches for none, and quantise its input.
    for name in ("input_scale", "pre_quant_scale"):
        if getattr(layer, name, None) is not None:
            attributes[name] = getattr(layer, name).to(like.device)
    return attributes


@contextmanager
def held(like: Tensor, *modules: torch.nn.Module) -> Iterator[None]:
    """Keep the weights of those modules that are layers on the device, for inputs of this device and dtype."""
    with ExitStack() as stack:
        for layer in filter(_can_hold, modules):
            stack.enter_context(_with_attributes(layer, _cast(layer, like)))
        yield


def scales_with_its_input(layer: Any) -> bool:
    """Whether a held linear layer that can be cut gives exactly 2**n times the output for 2**n times the input."""
    plain = not isinstance(layer.weight, QuantizedTensor) and not _quantises_input_by_tensor(layer)
    return layer.bias is None and (plain or _is_int8(layer))


def why_uncut(layer: Any, width: int) -> str | None:
    """Why a held linear layer cannot give its outputs in runs of `width`, if it cannot."""
    if not _can_hold(layer):
        return f"its layers are {class_path(layer)}"
    for adapter, _, covered in (entry for hook in bypass_hooks(layer) or () for entry in _entries(hook)):
        if class_path(adapter) != _LORA:
            return f"it has a bypass adapter of the kind {type(adapter).__name__}"
        axis, _, size = covered or (0, 0, layer.out_features)
        if axis or size != len(adapter.weights[0]):
            return "a bypass LoRA covers a part of it"
    if isinstance(weight := layer.weight, QuantizedTensor):
        cut = _CUTS.get(weight._layout_cls)
        if cut is None or width % cut[1] or any(getattr(weight._params, flag, False) for flag in _REORDERED):
            return f"its weights are in {weight._layout_cls}"
    return None


def _rows_of(tensor: Tensor, runs: list[slice]) -> Tensor:
    if tensor.dtype.itemsize == 1:  # Not every 8-bit type can be concatenated.
        return torch.cat([tensor.view(torch.uint8)[run] for run in runs]).view(tensor.dtype)
    return torch.cat([tensor[run] for run in runs])


def _weight_rows(weight: Tensor, runs: list[slice]) -> Tensor:
    if not isinstance(weight, QuantizedTensor):
        return _rows_of(weight, runs)
    codes = _rows_of(weight._qdata, runs)  # Indexing the weight itself would dequantise it.
    scales = {name: getattr(weight._params, name) for name in _CUTS[weight._layout_cls][0]}
    scales = {name: _rows_of(scale, runs) for name, scale in scales.items() if scale.numel() > 1}
    parameters = dataclasses.replace(weight._params, orig_shape=(len(codes), weight.shape[1]), **scales)
    cut: Tensor = QuantizedTensor(codes, weight._layout_cls, parameters)
    return cut


@contextmanager
def cut(layer: Any, runs: list[slice]) -> Iterator[None]:
    """Make a held linear layer, for which `why_uncut` gives None, compute only these runs of its outputs."""
    weight = _weight_rows(layer.weight, runs)
    bias = None if layer.bias is None else _rows_of(layer.bias, runs)
    with ExitStack() as stack:
        stack.enter_context(_with_attributes(layer, resident_attributes(layer, weight, bias)))
        for hook in bypass_hooks(layer) or ():
            entries = _entries(hook)
            for lora, _, covered in entries:
                up, *others = lora.weights
                before = covered[1] if covered else 0
                up = torch.nn.functional.pad(up, (0, 0, before, layer.out_features - before - len(up)))
                stack.enter_context(_with_attributes(lora, vars(lora) | {"weights": (_rows_of(up, runs), *others)}))
            uncovered = [(lora, strength, None) for lora, strength, _ in entries]
            stack.enter_context(_with_attributes(hook, vars(hook) | {"entries": uncovered}))
        yield
