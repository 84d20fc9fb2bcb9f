"""The attention functions that a benchmark compares: Keel's, PyTorch's and those of the peers that are installed."""

import functools
import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ..api import attention
from ..safety import safe_mode_reason

Attention = Callable[..., Tensor]  # (q, k, v, attn_mask=None)


def _cudnn(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, attn_mask)


def _kitchen(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    out: Tensor = importlib.import_module("comfy_kitchen").int8_attention(q, k, v, attn_mask=attn_mask)
    return out


def _sage(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    if attn_mask is not None:
        raise ValueError("takes no mask")
    if max(k.numel(), q.numel()) >= 1 << 30:
        raise ValueError("not run: its 32-bit offsets can fault at this size")
    out: Tensor = importlib.import_module("sageattention").sageattn(q, k, v)
    return out


_PEERS = {"comfy-kitchen": ("comfy_kitchen", _kitchen), "SageAttention": ("sageattention", _sage)}


def contenders(device: torch.device) -> dict[str, Attention]:
    keel: Attention = attention
    found = {"keel auto": keel}
    if device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0):
        found["keel hopper"] = functools.partial(keel, backend="int8", kernel="hopper")
    found["keel portable"] = functools.partial(keel, backend="int8", kernel="portable")
    found["keel precise"] = functools.partial(keel, backend="precise")
    found["pytorch"] = scaled_dot_product_attention
    if device.type == "cuda":
        found["cuDNN"] = _cudnn
    if device.type == "cuda" and not safe_mode_reason(device.index or 0):  # The peers' kernels do not ask the gate.
        found |= {name: function for name, (package, function) in _PEERS.items() if importlib.util.find_spec(package)}
    return found


def peer_versions() -> dict[str, str]:
    """Of the peers that were installed as packages."""
    installed = {
        found.name.lower().replace("-", "_"): found.version
        for found in importlib.metadata.distributions()
        if found.name and found.version
    }
    return {name: installed[package] for name, (package, _) in _PEERS.items() if package in installed}
