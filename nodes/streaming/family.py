"""What streaming has to know about a model. Each folder of nodes/models fills in one `Family`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import layers
from .block import Block
from .part import Part
from .twin import Random


class Latent(NamedTuple):
    batch: int
    channels: int
    frames: int
    height: int
    width: int


class Setting(NamedTuple):
    """All but the latent's shape that decides what a step needs."""

    network: Any
    conditionings: list[dict[str, Any]]
    itemsize: int
    quantised: bool = False  # Whether quantised weights keep their own product.
    kernels: bool = True  # Whether comfy-kitchen's own run.
    compiled: bool = False  # Whether it runs under ComfyUI's model compiler.
    masked: bool = False  # Whether there is a denoise mask.
    masked_within_frames: bool = False
    trained_sparse: bool = False  # Whether Keel runs the sparse attention that the weights were trained for.

    @property
    def fused_rope(self) -> bool:
        """Otherwise RoPE works on several copies of Q and K."""
        return self.kernels and self.itemsize == 2

    def feed_forward_bytes(self, up: Any, down: Any) -> float:
        return layers.feed_forward_bytes(up, down, self.itemsize, self.quantised, self.kernels)


@dataclass(frozen=True)
class Costs:
    """Bytes a row."""

    always: float  # Held for the whole step.
    whole: dict[str, float]  # Beside that, by each part that is left whole. The block's is beside its streamed parts'.


@dataclass(frozen=True)
class Family:
    name: str
    host_classes: tuple[str, ...]  # The base class, and the subclasses that Keel knows.
    parts: tuple[Part, ...]  # The first is the block.
    example: Callable[[Any, Random], tuple[Any, ...]]  # Tiny arguments for the network.
    rows: Callable[[Latent, dict[str, Any]], int]  # Of one video, under one conditioning.
    costs: Callable[[Setting, frozenset[str]], Costs]  # Given the parts that are left whole.
    video: Callable[[Latent], tuple[int, int, int]]  # The frames, height and width that a latent decodes to.
    latent_frames_step: int = 1  # Between the lengths that the model takes.
    compiled: bool = False  # Whether ComfyUI runs it under its model compiler, where that is on.

    @property
    def block(self) -> Block:
        assert isinstance(self.parts[0], Block)
        return self.parts[0]

    @property
    def part_names(self) -> frozenset[str]:
        return frozenset(part.name for part in (*self.parts, *self.block.parts))

    def includes(self, network: object) -> bool:
        return any(f"{kind.__module__}.{kind.__name__}" == self.host_classes[0] for kind in type(network).__mro__)

    def knows(self, network: object) -> bool:
        return layers.class_path(network) in self.host_classes
