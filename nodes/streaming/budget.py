"""What a render needs of the card and of system memory, from its shape alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import comfy.model_management

from . import layers
from .family import Family, Latent, Setting
from .part import find

_DESKTOP_BYTES = 1_500_000_000  # What the desktop and the CUDA context take of a card.
_SYSTEM_BYTES = 6_000_000_000  # What the system and ComfyUI take of system memory, without any weights.
_PIXEL_BYTES = 3 * 4


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


@dataclass(frozen=True)
class Render:
    family: Family
    setting: Setting
    latent: Latent

    @property
    def _block(self) -> Any:
        return find(self.setting.network, self.family.block.path)[0]

    def need(self, left_whole: Iterable[str] = ()) -> int:
        """Bytes of activations at a step's peak, if all but these parts are streamed."""
        family, setting, whole = self.family, self.setting, frozenset(left_whole)
        rows = self.latent.batch * max(family.rows(self.latent, each) for each in setting.conditionings or [{}])
        costs, heads = family.costs(setting, whole), family.block.attention
        results = rows * heads.results_width(self._block.get_submodule(heads.path)) * setting.itemsize
        streamed = heads.room(results) + rows * costs.whole[family.block.name] * (family.block.name in whole)
        return int(rows * costs.always + max([streamed, *(rows * costs.whole.get(name, 0) for name in whole)]))

    @property
    def whole_need(self) -> int:
        return self.need(self.family.part_names)

    @property
    def working_weights(self) -> int:
        """The least room for weights: one block's, dequantised."""
        linear = filter(layers.is_linear, self._block.modules())
        return int(sum(layer.in_features * layer.out_features for layer in linear) * self.setting.itemsize)

    @property
    def frames(self) -> int:
        return self.family.video(self.latent)[0]

    @property
    def decoded_bytes(self) -> int:
        frames, height, width = self.family.video(self.latent)
        return self.latent.batch * frames * height * width * _PIXEL_BYTES

    def room(self, card_bytes: int, free_bytes: int | None = None) -> int:
        """What a card of this size leaves for activations, if other programs leave `free_bytes` of it."""
        usable = min(card_bytes - _DESKTOP_BYTES, (free_bytes or card_bytes) - _reserved())
        return usable - self.working_weights

    def decodes_within(self, system_bytes: int) -> bool:
        return self.decoded_bytes <= system_bytes - _SYSTEM_BYTES

    def resized(self, **sizes: int) -> "Render":
        return replace(self, latent=self.latent._replace(**sizes))

    def longest(self, fits: Callable[["Render"], bool]) -> "Render | None":
        """The longest clip of this size, and no longer than this one, that fits."""
        lengths = range(self.latent.frames, 0, -self.family.latent_frames_step)
        return next(filter(fits, (self.resized(frames=length) for length in lengths)), None)

    def advice(self, fits: Callable[["Render"], bool]) -> str:
        _, height, width = self.family.video(self.latent)
        longest = self.longest(fits)
        if longest is None:
            return f"No clip fits at {width}x{height}."
        return f"The longest clip that fits at {width}x{height} has {longest.frames:,} frames."


def _reserved() -> int:
    return int(comfy.model_management.extra_reserved_memory())
