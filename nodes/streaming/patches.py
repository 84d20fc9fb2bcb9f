"""Finds what other nodes and plugins have done to a model. A patch may depend on seeing every row, so it gets them."""

from collections.abc import Callable, Collection
from typing import Any

from torch.nn import Module

from ..host import host_sparse
from ..models.layout import OWN_HOOK
from . import layers
from .part import Part, find

PATCHED = "another node or plugin has patched it"


def _is_hosts(function: Any) -> bool:
    return bool(getattr(function, "__globals__", {}).get("__name__", "").startswith(("comfy.", "torch.nn.")))


def is_hooked(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks.keys() - {OWN_HOOK})


def has_patched_class(module: Module, method: str = "forward") -> bool:
    """A loader's own linear layer treats each row alike, as the host's does."""
    return not (layers.is_linear(module) or _is_hosts(getattr(type(module), method)))


def is_replaced(module: Module, method: str = "forward") -> bool:
    """Whether something other than the host and its bypass LoRAs decides what the method computes."""
    replaced = layers.bypass_hooks(module) is None if method == "forward" else method in vars(module)
    return replaced or has_patched_class(module, method)


def is_patched_within(part: Part, module: Module, coming: Collection[Module] = ()) -> bool:
    return any(inner in coming or is_hooked(inner) or is_replaced(inner) for inner in part.sees_pieces(module))


def coming_patches(model: Any) -> set[Module]:
    """The modules that a model patcher's object patches will replace or change, once it is loaded."""
    owners = (find(model.model, path) or find(model.model, path.rpartition(".")[0]) for path in model.object_patches)
    return {module for modules in owners for module in modules}


def methods(network: Module) -> dict[str, Callable[..., Any]]:
    kinds = [kind for kind in reversed(type(network).__mro__) if kind.__module__.startswith("comfy.")]
    return {name: value for kind in kinds for name, value in vars(kind).items() if hasattr(value, "__globals__")}


def has_foreign_class(network: Module) -> bool:
    return not all(map(_is_hosts, methods(network).values())) or any(map(has_patched_class, network.modules()))


def others_need_memory(model: Any) -> bool:
    """Whether another node or plugin runs or keeps something within a step."""
    network, options = model.model.diffusion_model, model.model_options["transformer_options"]
    return bool(
        any(options.get("patches_replace", {}).values())
        or options.get("patches")
        or host_sparse.has_node(model)
        or model.model_patches_models()
        or not coming_patches(model).isdisjoint(network.modules())
        or any(name in vars(network) for name in methods(network))
        or any(map(is_hooked, network.modules()))
    )
