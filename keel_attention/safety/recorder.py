"""The flight recorder: what a host tells Keel about a prompt. None of it raises for disk or driver trouble."""

import atexit
import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .state import device_uuids, monitor, refresh, supervisor, utf8

_LONGEST_LOG_TEXT = 400
_MAY_CONCERN_A_CARD = re.compile("cuda|cublas|cudnn|gpu|vram|driver|exception|fatal", re.IGNORECASE)


class _Recorder(threading.Thread):
    """Carries the monitor process's readings to one render's record."""

    def __init__(self, render: Any) -> None:
        super().__init__(name="keel-recorder", daemon=True)
        self.render = render

    def run(self) -> None:
        trouble = ""
        while self.render.await_sample():
            _sample(self.render)
            if monitor().trouble != trouble:
                trouble = monitor().trouble
                self.render.note("sampler", utf8(trouble or "answers again"))


def _sample(render: Any, at: float | None = None) -> None:
    if uuids := device_uuids():
        supervisor().add_samples(render, monitor().read(uuids), at)


@atexit.register
def _stop() -> None:
    for recorder in [thread for thread in threading.enumerate() if isinstance(thread, _Recorder)]:
        end_prompt()
        recorder.render.stop_sampling()
        recorder.join(3)


def _running() -> Any:
    return watch.running() if (watch := supervisor()) else None


def begin_prompt(activity: str = "render") -> None:
    """Puts a marker on disk and starts the flight recorder."""
    end_prompt()
    if watch := refresh():
        _Recorder(watch.begin_render(activity)).start()


def end_prompt(error: str | None = None) -> None:
    """Clears the marker. `error` is the message of the exception that ended the prompt."""
    if not (render := _running()):
        return
    if error is not None:
        note_log(error)
        render.note_failure()
    _sample(render)
    supervisor().check_contexts()
    supervisor().end_render()


@contextmanager
def recording(activity: str) -> Iterator[None]:
    """Makes a prompt of the enclosed work, unless one is open already, which then goes on."""
    if _running():
        yield
        return
    begin_prompt(activity)
    try:
        yield
    except Exception as error:
        end_prompt(str(error))
        raise
    finally:
        end_prompt()


def note_node(label: str) -> None:
    if render := _running():
        render.note_node(utf8(label))


def note_unobserved(cause: str) -> None:
    """For a sampling run whose attention did not pass through Keel. INT8 is then never cleared for this prompt."""
    if watch := supervisor():
        watch.note_unobserved(utf8(cause or "the cause is unknown"))


def note_log(text: str) -> None:
    """Takes the host's warnings and errors. Anyone can quote a CUDA error, so a line only makes Keel ask the driver."""
    if not (render := _running()):
        return
    time = render.note("aimdo" if "VRAM Allocation failed" in text else "log", utf8(text[:_LONGEST_LOG_TEXT]))
    if "Exception during processing" in text:
        render.note_failure()
    if _MAY_CONCERN_A_CARD.search(text):
        _sample(render, time)  # A sample at the very moment of the line settles whether the card was still there.
        supervisor().check_contexts()


def usage() -> dict[str, Any]:
    """The attention calls of the current prompt, else the last."""
    watch = supervisor()
    counted = json.loads(watch.usage()) if watch else None
    return counted or {"calls": {}, "kernels": {}, "fallbacks": {}, "peak_scratch_bytes": 0, "unobserved": []}
