"""The wrapper round each sampling run of a patched model. It decides whether to stream."""

import functools
import gc
import math
from contextlib import ExitStack
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

from ..attention.sampling import trained_sparse_keep
from ..host import compiler
from ..ui.feedback import SamplingStatus
from . import card, layers, patches, rescue
from .budget import Render, gigabytes
from .calls import swapped
from .family import Family, Latent, Setting
from .plan import TOPIC, Plan
from .streamer import Streamer

WRAPPER_KEY = "keel_low_memory"
# Options under which the model may be given less than the whole latent at a time.
_SPLITTERS = ("model_function_wrapper", "sampler_calc_cond_batch_function", "context_handler")
_ADDRESSES_A_BYTE = 1.7  # The model compiler maps its memory at several addresses.
_MASK_POSITION = 3  # Among `outer_sample`'s arguments after the noise.


def _wrap(guider: Any, kind: str, wrapper: Any) -> None:
    """The guider's options last for this run only."""
    add_wrapper_with_key(kind, WRAPPER_KEY, wrapper, guider.model_options, is_model_options=True)


def _setting(family: Family, guider: Any, latent: Latent, mask: torch.Tensor | None) -> Setting:
    model = guider.model_patcher
    itemsize = model.model.get_dtype_inference().itemsize
    frames = None if mask is None else mask[0].flatten()[: math.prod(latent[2:])].view(latent.frames, -1)
    return Setting(
        model.model.diffusion_model,
        [conditioning for group in guider.conds.values() for conditioning in group or ()],
        itemsize,
        quantised=model.is_dynamic() or not model.patches,  # Or an offloaded layer with a LoRA is dequantised.
        kernels=layers.has_kernels(model.load_device),
        compiled=family.compiled and compiler.is_enabled(model.load_device),
        masked=frames is not None,
        masked_within_frames=frames is not None and bool((frames != frames[:, :1]).any()),
        trained_sparse=bool(trained_sparse_keep(model)),
    )


def _one_window(render: Render, model_options: dict[str, Any]) -> Render:
    """Under ComfyUI's context windows the model sees only some of the frames at a time."""
    windows: Any = model_options.get("context_handler")
    if getattr(windows, "dim", None) != Latent._fields.index("frames"):
        return render
    return render.resized(frames=min(render.latent.frames, windows.context_length))


def _why_auto_streams(render: Render, device: torch.device, total: int, free: int) -> str | None:
    need = render.whole_need
    if need > render.room(total):
        return "whole blocks would not fit this card"
    if need > render.room(total, free):
        return f"other programs leave only {gigabytes(free)} of the card"
    if render.setting.compiled and _ADDRESSES_A_BYTE * need > compiler.ADDRESS_BYTES:
        return "whole blocks would need more addresses than ComfyUI's model compiler has"
    return "whole blocks ran out of memory in an earlier run" if rescue.has_failed(render, device) else None


class LowMemory:
    def __init__(self, family: Family, mode: str, status: SamplingStatus, keel_attention: bool) -> None:
        self._family, self._mode, self._status, self._keel_attention = family, mode, status, keel_attention

    def __call__(self, executor: Any, noise: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        guider, status = executor.class_obj, self._status
        device, shapes = guider.model_patcher.load_device, kwargs.get("latent_shapes") or [noise.shape]
        mask = args[_MASK_POSITION] if len(args) > _MASK_POSITION else kwargs.get("denoise_mask")
        if device.type == "cuda":
            _wrap(guider, WrappersMP.SAMPLER_SAMPLE, functools.partial(card.measure_peak, device, status))
        if (render := self._render(guider, shapes[0], mask)) is None:
            return executor(noise, *args, **kwargs)

        save = rescue.will_not_decode(render, status)
        render = _one_window(render, guider.model_options)
        with ExitStack() as stack:
            streamer = self._start_streaming(guider, render, stack)  # A traceback keeps it, with its tensors.
            try:
                samples = executor(noise, *args, **kwargs)
            except Exception as error:
                if streamer is None and rescue.is_lack_of_memory(error):
                    rescue.note_failure(render, device)
                    then = "Queue" if self._mode == "auto" else "Set low_memory to auto, and queue"
                    advice = f"Whole blocks ran out of memory. {then} the prompt again: Keel will stream them."
                    rescue.tell(error, advice, status)
                raise
        if save:
            rescue.save_latent(samples, shapes, status)
        return samples

    def _render(self, guider: Any, shape: tuple[int, ...], mask: torch.Tensor | None) -> Render | None:
        if comfy.model_management.in_training:  # Gradients need the whole tensors.
            return None
        try:
            render = Render(self._family, _setting(self._family, guider, Latent(*shape), mask), Latent(*shape))
            render.need()
        except (AttributeError, LookupError, TypeError) as error:
            if self._mode != "off":
                unknown = f"this version of Keel does not know this model or latent: {error}"
                self._status.announce(TOPIC, f"The blocks are left whole, as {unknown}.")
            return None
        return render

    def _start_streaming(self, guider: Any, render: Render, stack: ExitStack) -> Streamer | None:
        if self._mode == "off":
            return None
        model, network = guider.model_patcher, render.setting.network
        total, free = comfy.model_management.get_total_memory(model.load_device), card.free_of_other_programs(model)
        if render.whole_need > render.room(total, free):
            gc.collect()  # A prompt that has just failed leaves its tensors in a cycle through ComfyUI's traceback.
            free = card.free_of_other_programs(model)
        cause = "low_memory is on" if self._mode == "on" else _why_auto_streams(render, model.load_device, total, free)
        if cause is None:
            return None

        plan = Plan(render, cause, self._status)
        streamer = Streamer(plan, self._keel_attention)
        stack.callback(streamer.close)
        plan.foresee(model)
        if self._family.knows(network) and not patches.has_foreign_class(network):
            streamer.rehearse(network, guider.model_options["transformer_options"])
        plan.check(total, free, may_be_split=any(key in guider.model_options for key in _SPLITTERS))
        _wrap(guider, WrappersMP.DIFFUSION_MODEL, streamer)
        stack.enter_context(swapped(model.model, memory_required=plan.estimator(model.model.memory_required)))
        return streamer
