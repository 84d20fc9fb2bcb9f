"""The values of the `attention` widget, and the backend that each one names."""

from dataclasses import dataclass
from typing import Any

from comfy.ldm.modules import attention as host

REGISTRY_NAME = "keel"
DEFAULT = "keel auto"
_KITCHEN = "comfy_kitchen_int8"
_HOST_INT8 = (_KITCHEN, "sage", "sage3")


@dataclass(frozen=True)
class Choice:
    label: str
    backend: str  # A backend of keel_attention, or else a name in ComfyUI's registry.
    is_keel: bool

    @property
    def quantises(self) -> bool:
        return self.is_keel or self.backend in _HOST_INT8

    @property
    def can_be_sparse(self) -> bool:
        return self.is_keel and self.backend != "precise"

    @property
    def available(self) -> bool:
        return self.is_keel or self.backend in host.REGISTERED_ATTENTION_FUNCTIONS


AUTO = Choice(DEFAULT, "auto", is_keel=True)
PYTORCH = Choice("pytorch attention", "pytorch", is_keel=False)


def all_choices() -> dict[str, Choice]:
    """Every choice by its label. comfy kitchen is listed even where it is missing, so that its workflows still open."""
    choices = [Choice(f"keel {backend}", backend, is_keel=True) for backend in ("auto", "int8", "precise")]
    choices += [PYTORCH, Choice("comfy kitchen attention", _KITCHEN, is_keel=False)]
    others = sorted(set(host.REGISTERED_ATTENTION_FUNCTIONS) - {REGISTRY_NAME, PYTORCH.backend, _KITCHEN})
    choices += [Choice(f"{name} attention", name, is_keel=False) for name in others]
    return {choice.label: choice for choice in choices}


def choose(label: str) -> Choice:
    choices = all_choices()
    if label not in choices:
        raise ValueError(f"attention must be one of {', '.join(map(repr, choices))}, not {label!r}")
    return choices[label]


def hosts_int8_default() -> str | None:
    """The name of ComfyUI's default backend, if that is an INT8 one."""
    registry = host.REGISTERED_ATTENTION_FUNCTIONS
    return next((name for name in _HOST_INT8 if registry.get(name) is host.optimized_attention), None)


def widgets() -> dict[str, Any]:
    """The two widgets that every node which runs attention has."""
    attention = (
        "keel auto: the fastest verified path for each call. keel int8: INT8 wherever a kernel takes the call. "
        "keel precise: INT8 scores with 16-bit values, for less error. The others are ComfyUI's own, for comparison."
    )
    safe_mode = (
        "On: a kernel must pass its self-test, and a card that was lost under INT8 attention stays on PyTorch "
        "attention. Off: the chosen backend runs anyway."
    )
    return {
        "attention": (list(all_choices()), {"default": DEFAULT, "tooltip": attention}),
        "safe_mode": ("BOOLEAN", {"default": True, "label_on": "on", "label_off": "off", "tooltip": safe_mode}),
    }
