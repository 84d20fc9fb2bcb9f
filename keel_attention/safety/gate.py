"""What stands between an attention call and an INT8 kernel."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .. import command_line, native
from ..errors import DeviceFault
from .fatal_errors import describe_fault
from .self_tests import wait_for_self_tests
from .state import home, probe, refresh, refreshed_supervisor, supervisor

_guard = ContextVar("keel_guard", default=(True, True))  # Whether the self-test counts, and whether safe mode does.
_recorded = ContextVar("keel_recorded", default=True)


@contextmanager
def unguarded(*, keep_self_test: bool = False) -> Iterator[None]:
    """Runs kernels in spite of an incident and, unless `keep_self_test`, in spite of the self-test."""
    token = _guard.set((keep_self_test, False))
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
    if (watch := supervisor()) is None:
        return "Keel's native module is missing" if kernel else None
    self_test, safe_mode = _guard.get()
    if (found := watch.refusal(device, kernel, self_test, safe_mode)) is None:
        return None
    obstacle = native.load().safety.Obstacle
    if found[0] == obstacle.NEEDS_REFRESH:
        found = refreshed_supervisor().refusal(device, kernel, self_test, safe_mode)
    if found and found[0] == obstacle.NEEDS_TEST:
        wait_for_self_tests(device, even_in_safe_mode=not safe_mode)
        found = watch.refusal(device, kernel, self_test, safe_mode)
    if found is None:
        return None
    if found[0] == obstacle.FAULTED:
        raise DeviceFault(_fault_message(device))
    if found[0] == obstacle.SAFE_MODE:
        return f"GPU {device} is in safe mode after an incident. See `{command_line('report')}`"
    return str(found[1])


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
    if (watch := supervisor()) and (kernel or _recorded.get()):
        watch.note_call(device, backend, kernel, shape, scratch_bytes, fallback_reason)


def note_foreign_int8(device: int | None, name: str, shape: tuple[int, ...]) -> None:
    """Call just before another library's INT8 attention runs."""
    note_call(device, name, name, shape, 0, None)


def note_fault(device: int, code: int) -> str:
    """Records a sticky CUDA error as an incident. Returns the request to restart."""
    watch = refreshed_supervisor()
    if not watch.running():
        probe()  # The incident describes the card, which no prompt has done.
    watch.note_fault(device, code)
    return _fault_message(device)


def _fault_message(device: int) -> str:
    return describe_fault(json.loads(supervisor().status())["faults"][device])


def reset() -> tuple[bool, str]:
    """Lifts safe mode and forgets the self-test verdicts. Returns whether that worked, and what to tell the user."""
    if not (watch := refresh()):
        return False, "Without Keel's native module there is nothing to reset."
    lifted = watch.reset()
    status = json.loads(watch.status())
    if held := [incident for incident in status["incidents"] if incident.get("safe_mode") is True]:
        obstacle = "cannot be read" if held[-1]["kind"] == "unreadable" else "is read-only"
        return False, f"Safe mode could not be lifted: part of {home()} {obstacle}."
    done = "Safe mode is lifted." if lifted else "No device was in safe mode."
    faults = [describe_fault(fault) for fault in status["faults"] if fault]
    return True, " ".join([done, "The kernels will be tested again before they are used.", *faults[:1]])
