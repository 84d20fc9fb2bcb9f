"""Asks a child process for NVML's readings, and never waits long for it. See native/safety/monitor.h."""

import json
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from .child import Child, steps

START_SECONDS, PROBE_SECONDS, SAMPLE_SECONDS = 10.0, 2.0, 0.5
RESTART_SECONDS = 5.0
# Its input ends when this process does, in whatever way. If NVML holds it for a minute, it ends itself.
_SCRIPT = """
import faulthandler, json
try:
    for request in sys.stdin:
        faulthandler.dump_traceback_later(60, exit=True)
        report(safety.read_cards(*json.loads(request)))
        faulthandler.cancel_dump_traceback_later()
finally:
    faulthandler.dump_traceback_later(60, exit=True)
    safety.record_aftermath(*sys.argv[1:])
"""
_HUNG, _ABSENT = '{"state": "hung"}', '{"state": "unknown"}'


class MonitorProcess:
    def __init__(self, home: Path, owner: str) -> None:
        self._arguments = str(home), owner
        self._lock = threading.Lock()
        self._child: Child | None = None
        self._next_start: float | None = None
        self._overdue = False  # The last request is unanswered.
        self.trouble = ""  # Why the last request got no readings.

    def read(self, uuids: Iterable[str], settings: bool = False) -> str:
        """The readings, as JSON for the supervisor."""
        patience = START_SECONDS if self._next_start is None else PROBE_SECONDS if settings else SAMPLE_SECONDS
        if not any(self._lock.acquire(timeout=step) for step in steps(patience)):
            return _HUNG
        try:
            return self._exchange(json.dumps([list(uuids), settings]), patience)
        finally:
            self._lock.release()

    def _exchange(self, request: str, patience: float) -> str:
        if not (child := self._child or self._start()):
            return _ABSENT
        answer = child.receive(0) if self._overdue else "none is due"
        if answer:  # A late answer is stale.
            child.send(request)
            self._overdue = True
            answer = child.receive(patience)
        self._overdue = answer is None
        if answer == "":
            self._child = None
        self.trouble = "" if answer else "gets no answer from NVML" if answer is None else child.ending() or "ended"
        return answer or (_HUNG if answer is None else _ABSENT)

    def _start(self) -> Child | None:
        if self._next_start is None or time.monotonic() >= self._next_start:
            self._next_start = time.monotonic() + RESTART_SECONDS
            try:
                self._child = Child(_SCRIPT, *self._arguments)
            except OSError as error:
                self.trouble = f"could not start ({error})"
        return self._child

    def close(self) -> None:
        self._next_start = float("inf")
        if child := self._child:
            child.process.kill() if self._overdue else child.send(None)
