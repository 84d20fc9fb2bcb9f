"""Sends a checked call to the INT8 kernels or to PyTorch."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from . import fallback, int8, size_rule
from .arguments import Call
from .errors import Unsupported
from .safety import gate

_log = logging.getLogger("keel")
_logged: set[str] = set()


class Route(NamedTuple):
    """All that follows from a call's shapes, strides, dtypes and options, so that calls like it can share it."""

    device: int | None
    backend: str  # "int8", "precise" or "pytorch".
    kernel: str | None
    reason: str | None  # Why the call goes to PyTorch though that was not asked for.
    may_fall_back: bool
    whole: bool  # PyTorch can take the tensors as they are.


def route(call: Call, backend: str, kernel: str | None, may_fall_back: bool) -> Route:
    """Raises Unsupported if no kernel takes the call and it may not fall back."""
    device = call.q.get_device() if call.q.is_cuda else None
    may_fall_back |= backend == "auto"
    reason = None
    if backend != "pytorch" and 0 not in call.shape:
        try:
            int8.require_kernel(call)
            if backend == "auto" and kernel is None:
                reason = _objection(call, device)
        except Unsupported as error:
            reason = _excuse(error, may_fall_back)
        if reason is None:
            return Route(device, "int8" if backend == "auto" else backend, kernel, None, may_fall_back, False)
        _log_once(logging.INFO, reason)
    return Route(device, "pytorch", None, reason, True, fallback.takes_whole(call))


def follow(call: Call, way: Route) -> tuple[Tensor, Tensor | None]:
    """The output, and the log-sum-exp if the call asks for it."""
    reason, whole = way.reason, way.whole
    if way.backend != "pytorch":
        try:
            return int8.run(call, way.device, way.backend, way.kernel)
        except Unsupported as error:
            reason = _excuse(error, way.may_fall_back)
        whole = fallback.takes_whole(call)
    gate.note_call(way.device, "pytorch", None, call.shape, 0, reason)
    return fallback.run(call, whole)


def _objection(call: Call, device: int | None) -> str | None:
    if device is None:
        return "PyTorch is the fast path on the CPU"
    slow = call.q.dtype == torch.float32 or not (fallback.takes_whole(call) or fallback.on_cudnn(call))
    mask = call.mask
    if not slow and mask is not None and mask.shape[2] > 1 and (mask.dtype != torch.bool or mask.stride(3) != 1):
        return "PyTorch is faster on masks that the kernels must read one entry at a time"
    with int8.native_refusals():
        return size_rule.rule(device).model.objection(call.shape, call.mask_shape(), call.causal, slow) or None


def _excuse(error: Unsupported, may_fall_back: bool) -> str:
    if not may_fall_back:
        raise error
    _log_once(logging.WARNING, str(error))
    return str(error)


def _log_once(level: int, reason: str) -> None:
    if reason not in _logged:
        _logged.add(reason)
        _log.log(level, "Keel uses PyTorch attention for some calls: %s", reason)
