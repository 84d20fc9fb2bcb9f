"""The state folder, and the process's one native supervisor with its monitor process."""

import atexit
import functools
import json
import os
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .. import native
from ..errors import NativeUnavailable
from . import shutdowns
from .monitor import MonitorProcess

_creating = threading.Lock()
_refreshing = threading.RLock()
_refreshed = threading.Event()


def home() -> Path:
    """`KEEL_HOME`, else the platform's usual place for a program's state."""
    if chosen := os.environ.get("KEEL_HOME"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local", "Keel")
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "keel")


def utf8(text: str) -> bytes:
    """For text that may hold an undecodable file name."""
    return text.encode(errors="replace")


@functools.cache
def _create() -> tuple[Any, Any]:
    try:
        core = native.load().safety
    except NativeUnavailable:
        return None, None
    return core.Supervisor(home(), time.localtime().tm_gmtoff), MonitorProcess(home(), core.process_name())


@functools.cache  # Every attention call asks, and only the first needs the lock.
def supervisor() -> Any:
    """None without the native module, when no Keel kernel can run either. It has touched neither disk nor driver."""
    with _creating:
        return _create()[0]


def monitor() -> MonitorProcess:
    """Needs the native module."""
    with _creating:
        made: MonitorProcess = _create()[1]
        return made


@atexit.register
def _close() -> None:
    if _refreshed.is_set():
        monitor().close()


def device_uuids() -> list[str]:
    return list(native.load().safety.device_uuids())


def free_memory(device: int) -> int | None:
    """The card's free bytes now, or None if NVML does not say. Unlike CUDA on Windows, it counts other programs."""
    if not supervisor() or device >= len(uuids := device_uuids()):
        return None
    readings = json.loads(monitor().read([uuids[device]]))
    mib = readings.get("cards", {}).get(uuids[device], {}).get("memory_free_mib")
    return None if mib is None else int(mib) << 20


def probe(other_uuids: Iterable[str] = ()) -> None:
    """Gives the supervisor each card's settings and state as they are now."""
    uuids = {*device_uuids(), *other_uuids}
    supervisor().observe(monitor().read(uuids, settings=True) if uuids else "{}")


def refresh() -> Any:
    """The supervisor, once it has probed the cards, reread the folder and judged the work that dead processes left."""
    if watch := supervisor():
        with _refreshing:
            abandoned = json.loads(watch.abandoned())
            orderly = {work["id"]: work["rebooted"] and shutdowns.was_orderly(work["time"]) for work in abandoned}
            probe(uuid for work in abandoned for uuid in work["uuids"])
            watch.refresh(orderly)
            _refreshed.set()
    return watch


def refreshed_supervisor() -> Any:
    """The supervisor, once it has been refreshed at least once."""
    if _refreshed.is_set():
        return supervisor()
    with _refreshing:
        return supervisor() if _refreshed.is_set() else refresh()
