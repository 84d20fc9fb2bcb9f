"""Runs the self-test in child processes, where a faulty kernel cannot take the caller's CUDA context with it."""

import atexit
import json
import threading
from collections.abc import Callable, Iterable
from typing import Any

from .child import Child, steps
from .state import device_uuids, probe, refreshed_supervisor, supervisor, utf8

RUN_LIMIT_SECONDS = 20.0  # For one kernel, once it is loaded.
LOAD_LIMIT_SECONDS = 180.0  # For any other step. On a card newer than Keel, loading compiles the kernels.

_CHILD = "safety.run_self_test(sys.argv[1], sys.argv[2:], report)"

_one_child = threading.Lock()
_starting = threading.Lock()
_exiting = threading.Event()
_threads: list[threading.Thread] = []


class _Job(threading.Thread):
    """Tests the kernels that are due on one device."""

    def __init__(self, device: int, total: int, asked: bool) -> None:
        super().__init__(name="keel-self-test", daemon=True)
        self.device, self.total, self.asked = device, total, asked
        self.done = 0

    def run(self) -> None:
        uuid = device_uuids()[self.device]
        with _one_child:
            while not _exiting.is_set() and (kernels := supervisor().due_for_test(self.device, self.asked)):
                self.done = max(0, self.total - len(kernels))
                reports: list[dict[str, Any]] = []
                probe()
                supervisor().begin_self_test(self.device)
                try:
                    ending = self._run_child([uuid, *kernels], reports)
                except OSError as error:
                    ending = f"could not start ({error})"
                probe()
                supervisor().end_self_test(self.device, json.dumps([] if _exiting.is_set() else reports), utf8(ending))

    def _run_child(self, arguments: list[str], reports: list[dict[str, Any]]) -> str:
        """Collects the child's reports. Returns how it ended, unless that was normally."""
        child = Child(_CHILD, *arguments)
        waits = steps(limit := LOAD_LIMIT_SECONDS)
        while waits and not _exiting.is_set():
            if (report := child.receive(waits.pop())) == "":
                return child.ending()
            if report:
                reports.append(json.loads(report))
                self.done += reports[-1]["state"] in ("passed", "failed")
                limit = RUN_LIMIT_SECONDS if reports[-1]["state"] == "running" else LOAD_LIMIT_SECONDS
                waits = steps(limit)
        child.process.kill()
        return f"hung for {limit:g} s"


def _start(thread: threading.Thread) -> None:
    _threads[:] = [*filter(threading.Thread.is_alive, _threads), thread]
    thread.start()


@atexit.register
def _stop() -> None:
    """A test that the exit cuts short leaves no verdict and no marker."""
    _exiting.set()
    for thread in list(_threads):
        thread.join(5)


def wait_for_self_tests(
    device: int, progress: Callable[[int, int], None] | None = None, *, even_in_safe_mode: bool = False
) -> None:
    """Returns once no kernel on `device` is due for a test. `progress(done, total)` may raise; the test goes on."""
    watch = refreshed_supervisor()
    if watch is None or not (due := watch.due_for_test(device, even_in_safe_mode)):
        return
    with _starting:
        job = next((job for job in _threads if isinstance(job, _Job) and job.device == device and job.is_alive()), None)
        if job is None:
            _start(job := _Job(device, len(due), even_in_safe_mode))
    while job.is_alive():
        if progress:
            progress(job.done, job.total)
        job.join(0.1)


def start_self_tests(devices: Iterable[int] | None = None) -> None:
    """Looks for crashes and tests `devices`, or all, in the background."""

    def run() -> None:
        if refreshed_supervisor():
            for device in range(len(device_uuids())) if devices is None else devices:
                wait_for_self_tests(device)

    with _starting:
        _start(threading.Thread(target=run, name="keel-start", daemon=True))
