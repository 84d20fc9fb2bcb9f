"""Finds a pipeline's denoisers, and puts the hooks on them."""

from typing import Any

from diffusers import ModelMixin
from diffusers.utils.torch_utils import unwrap_module
from torch.nn import Module

from ..call.sparsity import Sparse
from .first_steps import FirstSteps
from .hook import attach, detach, ulysses_degree
from .mode import ModelMode


def enable(
    target: Any,
    *,
    backend: str = "auto",
    sparse: Sparse | None = None,
    kernel: str | None = None,
    scratch_limit: int | None = None,
    dense_first_steps: float | None = None,
) -> None:
    """Sends the attention of a diffusers model, or of a pipeline's denoisers, to `attend` with these options.

    Calling it again replaces the options. Under `sparse`, the text rows of joint attention stay exact, and
    `dense_first_steps` is the share of each render's steps that stay dense: 0.2 by default, for a pipeline only.
    """
    models, has_steps = _denoisers(target), hasattr(target, "scheduler")
    first_steps = FirstSteps(target, 0.2 * has_steps if dense_first_steps is None else dense_first_steps)
    if dense_first_steps and not has_steps:
        raise ValueError(f"dense_first_steps needs a pipeline with a scheduler, not a {type(target).__name__}")
    modes = {model: ModelMode(backend, sparse, kernel, scratch_limit, first_steps) for model in models}
    for model in modes:
        for module in _attention_modules(model):
            ulysses_degree(module)  # Raises before anything has changed.
    disable(target)
    for model, mode in modes.items():
        for module in _attention_modules(model):
            attach(module, mode)
        if sparse is not None:
            before = model.register_forward_pre_hook(mode.before_model, with_kwargs=True)
            model._keel_hooks = before, model.register_forward_hook(mode.after_model)


def disable(target: Any) -> None:
    """Undoes `enable`."""
    for model in _denoisers(target):
        for hook in vars(model).pop("_keel_hooks", ()):
            hook.remove()
        for module in _attention_modules(model):
            detach(module)


def _denoisers(target: Any) -> list[Any]:
    """Text encoders are no `ModelMixin`, and autoencoders have `decode`."""
    if not isinstance(target, Module) and not hasattr(target, "components"):
        raise TypeError(f"target must be a diffusers pipeline or model, not {type(target).__name__}")
    parts = [target] if isinstance(target, Module) else target.components.values()
    models = [unwrap_module(part) for part in parts if isinstance(part, Module)]
    found = [m for m in models if isinstance(m, ModelMixin) and not hasattr(m, "decode") and _attention_modules(m)]
    if not found:
        raise ValueError(
            f"{type(target).__name__} is not, and does not hold, a diffusers denoiser with attention processors. "
            "Run it under keel_attention.replace_sdpa() instead"
        )
    return found


def _attention_modules(model: Module) -> list[Module]:
    return [module for module in model.modules() if hasattr(module, "processor")]
