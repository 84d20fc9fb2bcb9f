"""Runs one attention module under its model's mode."""

import functools
import inspect
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

from ..errors import Unsupported
from ..integrations.sdpa_mode import warn_once
from .mode import ModelMode

_reached: set[type] = set()  # The kinds of processor that have called PyTorch's attention.


def ulysses_degree(module: Any) -> int:
    parallel = getattr(module.processor, "_parallel_config", None)
    if parallel is None:
        return 1
    if parallel.context_parallel_config.ring_degree > 1:
        raise Unsupported("diffusers runs ring attention only on its own kernels. Use ulysses_degree with Keel")
    return int(parallel.context_parallel_config.ulysses_degree)


def attach(module: Any, mode: ModelMode) -> None:
    """Gives the module a subclass of its class, as PyTorch's parametrizations do.

    So Keel is outside `forward`, which caches and offloading wrap and reset. PyTorch's own pair of hooks would leave
    the mode on after a KeyboardInterrupt.
    """
    if not hasattr(module, "_keel_mode"):
        module.__class__ = _subclass(module.__class__)
    module._keel_mode = mode


def detach(module: Any) -> None:
    """Under another library's later subclass, Keel's stays and idles."""
    vars(module).pop("_keel_mode", None)
    if "_keel_mode" in vars(type(module)):
        module.__class__ = type(module).__base__


@functools.cache
def _subclass(base: Any) -> Any:
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        mode, processor = module._keel_mode, module.processor
        chosen = getattr(processor, "_attention_backend", AttentionBackendName.NATIVE)
        backend = _AttentionBackendRegistry._active_backend if chosen is None else chosen
        other_backend = backend != AttentionBackendName.NATIVE
        if mode is None or (other_backend and _keeps_its_backend(type(processor), backend)):
            return base.__call__(module, *args, **kwargs)
        mode.attended, mode.ranks = False, ulysses_degree(module)
        try:
            if other_backend:  # Only the native one is sure to call PyTorch. For each call, as processors get replaced.
                processor._attention_backend = AttentionBackendName.NATIVE
            with mode:
                output = base.__call__(module, *args, **kwargs)
        finally:
            if other_backend:
                processor._attention_backend = chosen
        _note(type(processor), mode.attended)
        return output

    def reduce(module: Any, protocol: int) -> Any:
        """Pickle would look the subclass up by its name."""
        return (
            (_blank, (base,), module.__getstate__()) if type(module) is made else base.__reduce_ex__(module, protocol)
        )

    members = {"__call__": call, "__reduce_ex__": reduce, "__module__": base.__module__, "_keel_mode": None}
    made = type(base.__name__, (base,), members)
    return made


def _blank(base: type) -> Any:
    return object.__new__(_subclass(base))


@torch.compiler.assume_constant_result
def _keeps_its_backend(processor: type, backend: str) -> bool:
    """Whether the backend may carry the pattern of attention: flex as a block mask, another as a sliding window.

    A model hands its pattern to a backend only after asking which that is.
    """
    name = AttentionBackendName(backend).value
    keeps = name == "flex" or "AttentionBackendName" in getattr(inspect.unwrap(processor.__call__), "__globals__", ())
    if keeps:
        warn_once(f"Keel leaves {processor.__name__} on the backend '{name}', which may carry its pattern of attention")
    return keeps


@torch.compiler.assume_constant_result
def _note(processor: type, attended: bool) -> None:
    """A step that a cache answers makes no call either, but it comes after one that did."""
    if attended:
        _reached.add(processor)
    elif processor not in _reached:
        warn_once(f"Keel did not run in {processor.__name__}, which made no call of PyTorch's attention")
