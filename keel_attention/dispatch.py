"""Sends a checked call to the INT8 kernels or to PyTorch."""

import logging

import torch
from torch import Tensor

from . import fallback, int8, size_rule
from .arguments import Call, Result, Runner
from .errors import Unsupported

_log = logging.getLogger("keel")
_logged: set[str] = set()


def runner(call: Call, backend: str, kernel: str | None, may_fall_back: bool) -> Runner:
    """Raises Unsupported if no kernel takes the call and it may not fall back."""
    if backend == "pytorch" or 0 in call.shape:
        return fallback.runner(call, None)
    if backend != "auto":
        return _on_int8(call, backend, kernel, may_fall_back)
    if kernel is not None:
        return _on_int8(call, "int8", kernel, True)
    fit = fallback.fit(call)
    if fit is not fallback.Fit.WHOLE_ON_CUDNN:
        return _fastest(call, fit is fallback.Fit.WHOLE)
    make = call.maker()

    def choose_each_time(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Result:
        call = make(q, k, v, mask)
        return _fastest(call, fallback.picks_cudnn(call))(q, k, v, mask)

    return choose_each_time


def _on_int8(call: Call, backend: str, kernel: str | None, may_fall_back: bool) -> Runner:
    try:
        int8.require_kernel(call)
        attend = int8.runner(call, backend, kernel)
    except Unsupported as error:
        return fallback.runner(call, _excuse(error, may_fall_back))
    make = call.maker()

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Result:
        try:
            return attend(q, k, v, mask)
        except Unsupported as error:
            reason = _excuse(error, may_fall_back)
        return fallback.runner(make(q, k, v, mask), reason)(q, k, v, mask)

    return run


def _fastest(call: Call, whole_in_pytorch: bool) -> Runner:
    try:
        int8.require_kernel(call)
        reason = _objection(call, slow_in_pytorch=call.q.dtype == torch.float32 or not whole_in_pytorch)
    except Unsupported as error:
        reason = _excuse(error, True)
    if reason is None:
        return _on_int8(call, "int8", None, True)
    _log_once(logging.INFO, reason)
    return fallback.runner(call, reason)


def _objection(call: Call, slow_in_pytorch: bool) -> str | None:
    device, mask = call.device_index(), call.mask
    if device is None:
        return "PyTorch is the fast path on the CPU"
    by_entry = mask is not None and mask.shape[2] > 1 and (mask.dtype != torch.bool or mask.stride(3) != 1)
    if by_entry and not slow_in_pytorch:
        return "PyTorch is faster on masks that the kernels must read one entry at a time"
    with int8.native_refusals():
        model = size_rule.rule(device).model
        return model.objection(call.shape, call.mask_shape(), call.causal, slow_in_pytorch) or None


def _excuse(error: Unsupported, may_fall_back: bool) -> str:
    if not may_fall_back:
        raise error
    _log_once(logging.WARNING, str(error))
    return str(error)


def _log_once(level: int, reason: str) -> None:
    if reason not in _logged:
        _logged.add(reason)
        _log.log(level, "Keel uses PyTorch attention for some calls: %s", reason)
