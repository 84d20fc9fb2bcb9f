"""How much of the card a run can have, and how much it took."""

from typing import Any

import comfy.model_management
import torch

from keel_attention import safety

from ..host import compiler
from ..ui.feedback import SamplingStatus
from .budget import gigabytes


def free_of_other_programs(model: Any) -> int:
    """What is free, and what ComfyUI can unload."""
    device = model.load_device
    loaded = [other for other in comfy.model_management.loaded_models() if other and other.load_device == device]
    free = model.get_free_memory(device) + sum(other.loaded_size() for other in loaded if not other.is_dynamic())
    if device.type == "cuda" and (really_free := safety.free_memory(device.index or 0)) is not None:
        free -= max(0, torch.cuda.mem_get_info(device)[0] - really_free)  # On Windows, CUDA does not see the others.
    return max(1, int(free))


def measure_peak(device: torch.device, status: SamplingStatus, executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the sampler, once the weights are loaded.

    Other plugins read PyTorch's peak too, so it is not reset. It is this run's only if this run raised it.
    """
    before, earlier_peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    output = executor(*args, **kwargs)
    peak, planned = torch.cuda.max_memory_allocated(device), compiler.planned_bytes()
    if peak > earlier_peak and planned is not None:
        status.note("peak", f"Measured peak: {gigabytes(peak - before + planned)} for sampling, beside the weights.")
    return output
