"""What stands between an attention call and an INT8 kernel."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .. import command_line
from ..errors import DeviceFault
from .advice import describe_fault
from .self_tests import wait_for_self_tests
from .state import informed_monitor, monitor, probe

# Guard and Admission in native/safety/monitor.h.
_NO_GUARD, _SELF_TEST_GUARD, _FULL_GUARD = range(3)
_ALLOWED, _REFUSED, _NEEDS_TEST, _FAULTED, _SAFE_MODE, _NEEDS_REFRESH = range(6)

_guard = ContextVar("keel_guard", default=_FULL_GUARD)
_recorded = ContextVar("keel_recorded", default=True)


@contextmanager
def unguarded(*, keep_self_test: bool = False) -> Iterator[None]:
    """Runs kernels in spite of an incident and, unless `keep_self_test`, in spite of the self-test."""
    token = _guard.set(_SELF_TEST_GUARD if keep_self_test else _NO_GUARD)
    try:
        yield
    finally:
        _guard.reset(token)


@contextmanager
def unrecorded() -> Iterator[None]:
    """For PyTorch calls that only measure another call, and must not count as fallbacks."""
    token = _recorded.set(False)
    try:
        yield
    finally:
        _recorded.reset(token)


def refusal(device: int, kernel: str) -> str | None:
    """Why `kernel` must not run on `device`, after its self-test if one is due. Raises DeviceFault after a fault."""
    if (watch := monitor()) is None:
        return "Keel's native module is missing" if kernel else None
    admission, reason = watch.admit(device, kernel, _guard.get())
    if admission == _ALLOWED:
        return None
    if admission == _NEEDS_REFRESH:
        admission, reason = informed_monitor().admit(device, kernel, _guard.get())
    if admission == _NEEDS_TEST:
        wait_for_self_tests(device, even_in_safe_mode=_guard.get() == _SELF_TEST_GUARD)
        admission, reason = watch.admit(device, kernel, _guard.get())
    if admission == _FAULTED:
        raise DeviceFault(_fault_message(device))
    if admission == _SAFE_MODE:
        return f"GPU {device} is in safe mode after an incident. See `{command_line('report')}`"
    return None if admission == _ALLOWED else str(reason)


def safe_mode_reason(device: int) -> str | None:
    """Why nobody's INT8 kernel should run on `device`."""
    return refusal(device, "")


def note_call(
    device: int | None,
    backend: str,
    kernel: str | None,
    shape: tuple[int, ...],
    scratch_bytes: int,
    fallback_reason: str | None,
) -> None:
    """Call just before attention runs. `kernel` names the INT8 kernel, if there is one."""
    if (watch := monitor()) and (kernel or _recorded.get()):
        watch.note_call(device, backend, kernel, shape, scratch_bytes, fallback_reason)


def note_foreign_int8(device: int | None, name: str, shape: tuple[int, ...]) -> None:
    """Call just before another library's INT8 attention runs."""
    note_call(device, name, name, shape, 0, None)


def note_fault(device: int, code: int) -> str:
    """Records a sticky CUDA error as an incident. Returns the request to restart."""
    watch = informed_monitor()
    if not watch.running():
        probe()  # The incident describes the card, which no prompt has done.
    watch.note_fault(device, code)
    return _fault_message(device)


def _fault_message(device: int) -> str:
    return describe_fault(json.loads(monitor().status())["faults"][device])
