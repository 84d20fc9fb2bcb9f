"""Keeps a render from being lost to a lack of memory: on the card, by the next run, and in the system, by a file."""

import importlib
import math
from pathlib import Path

import comfy.model_management
import torch

from keel_attention import errors

from ..ui.feedback import SamplingStatus
from .budget import Render, gigabytes

_AIMDO_ERRORS = ("VRAM grow failed", "Fault failed", "memory compile error")
# For each kind of network and card, the least estimate of a run whose whole blocks ran out of memory.
_failures: dict[tuple[type, torch.device], int] = {}


def is_lack_of_memory(error: BaseException) -> bool:
    return errors.is_out_of_memory(error) or any(text in str(error) for text in _AIMDO_ERRORS)


def has_failed(render: Render, device: torch.device) -> bool:
    return render.whole_need >= _failures.get((type(render.setting.network), device), math.inf)


def note_failure(render: Render, device: torch.device) -> None:
    if not has_failed(render, device):
        _failures[type(render.setting.network), device] = render.whole_need


def tell(error: BaseException, advice: str, status: SamplingStatus) -> None:
    """On the node, and in ComfyUI's dialog."""
    status.announce("out of memory", advice)
    error.args = (f"{error}\n\nKeel: {advice}",)


def will_not_decode(render: Render, status: SamplingStatus) -> bool:
    system = comfy.model_management.get_total_memory(torch.device("cpu"))
    if render.decodes_within(system):
        return False
    advice = render.advice(lambda shorter: shorter.decodes_within(system))
    status.announce(
        "system memory",
        f"The decoded frames will take {gigabytes(render.decoded_bytes)}, too much for this computer's "
        f"{gigabytes(system)} of system memory. {advice} Keel saves the latent when sampling ends.",
    )
    return True


def save_latent(samples: torch.Tensor, shapes: list[tuple[int, ...]], status: SamplingStatus) -> None:
    """`samples` holds the video and any audio, one after the other. Each gets a file that core's Load Latent reads."""
    streams = samples.reshape(len(samples), -1).split([math.prod(shape[1:]) for shape in shapes], 1)
    files = []
    try:
        for kind, stream, shape in zip(("video", "audio"), streams, shapes, strict=False):
            saved = (
                importlib.import_module("nodes")
                .SaveLatent()
                .save({"samples": stream.reshape(shape).cpu()}, f"latents/keel_{kind}")
            )
            (entry,) = saved["ui"]["latents"]
            files.append(Path("output", entry["subfolder"], entry["filename"]).as_posix())
    except Exception as error:  # A full disk must not cost the render.
        status.announce("saved latent", f"The latent could not be saved: {getattr(error, 'strerror', None) or error}.")
        return
    status.announce(
        "saved latent",
        f"The latent is saved as {' and '.join(files)}. If decoding fails, copy that to ComfyUI's input folder and "
        "open it with Load Latent. Decode the video in parts, with LatentCut along t before VAE Decode, or whole on a "
        "computer with more memory." + (" VAE Decode Audio, or LTX's own, takes the audio." * (len(files) > 1)),
    )
