"""Sends a checked call to the INT8 kernels or to PyTorch."""

import logging

from torch import Tensor

from . import fallback, int8, size_rule
from .arguments import Call
from .errors import Unsupported
from .safety import gate

_log = logging.getLogger("keel")
_logged: set[str] = set()


def dispatch(call: Call, backend: str, kernel: str | None, may_fall_back: bool) -> tuple[Tensor, Tensor | None]:
    """The output, and the log-sum-exp if the call asks for it."""
    reason = None
    if backend != "pytorch" and 0 not in call.shape:
        try:
            if reason := int8.obstacle(call):
                raise Unsupported(reason)
            if backend == "auto" and kernel is None:
                reason = size_rule.objection(call) if call.q.is_cuda else "PyTorch is the fast path on the CPU"
            if reason is None:
                return int8.run(call, "int8" if backend == "auto" else backend, kernel)
            level = logging.INFO
        except Unsupported as error:
            if backend != "auto" and not may_fall_back:
                raise
            reason, level = str(error), logging.WARNING
        if reason not in _logged:
            _logged.add(reason)
            _log.log(level, "Keel uses PyTorch attention for some calls: %s", reason)
    gate.note_call(call.q.get_device() if call.q.is_cuda else None, "pytorch", None, call.shape, 0, reason)
    return fallback.run(call)
