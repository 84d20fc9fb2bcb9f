"""A module's code and settings, without its patches, on small random float32 weights on the CPU."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter

from . import layers

Random = Callable[..., Tensor]

_RANK = 8


def seeded() -> Random:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32)


class _ThinLinear(Module):
    """A linear layer of the real one's size and of low rank, which costs next to nothing to make."""

    weight_function = bias_function = ()

    def __init__(self, real: Any, random: Random) -> None:
        super().__init__()
        self.in_features, self.out_features = real.in_features, real.out_features
        self._down = random(self.in_features, _RANK) * self.in_features**-0.5
        self._up = random(_RANK, self.out_features) * _RANK**-0.5
        self.bias = random(self.out_features)
        self.weight = self._down[:, 0].expand(self.out_features, -1)  # For code that casts the weight itself.

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = x @ self._down @ self._up + self.bias
        return out


def structure(module: Module) -> tuple[Any, ...]:
    """Equal for modules that run the same code with the same settings."""
    if layers.is_linear(module):
        return module.in_features, module.out_features
    plain = (bool, int, float, str, tuple)
    settings = [item for item in vars(module).items() if isinstance(item[1], plain)] if module._modules else []
    children = [(name, structure(child)) for name, child in module.named_children()]
    return type(module).forward, repr(settings), *children


def twin_of(module: Module, random: Random) -> Any:
    """Of a list of modules it has one of each kind."""
    if layers.is_linear(module):
        return _ThinLinear(module, random)
    if isinstance(module, ModuleList):
        return ModuleList(twin_of(member, random) for member in {structure(one): one for one in module}.values())
    twin = copy.copy(module)
    attributes = layers.resident_attributes(module, None, None) | vars(Module())
    replaced = {name for name in attributes if callable(getattr(type(module), name, None))}
    twin.__dict__ = {name: value for name, value in attributes.items() if name not in {*replaced, "weight", "bias"}}
    if "bias" in vars(module):
        twin.bias = module.bias
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        twin._parameters[name] = None if tensor is None else Parameter(1 + random(*tensor.shape) / 2, False)
    twin._modules = {name: None if child is None else twin_of(child, random) for name, child in module._modules.items()}
    twin.training = module.training
    return twin
