"""Reads ComfyUI's console, its log files and its Error Report, and splits them into runs and renders."""

import re

from .model import SIGNS, Card, Event, Reader, Source
from .signs import complains, named_card, read_sign
from .timestamps import STAMP

# The Error Report stamps each write, and a log file each line that follows an unfinished progress bar.
_BEFORE_WRITE = re.compile(r"(?=\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6} - |\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)")
_DEVICE = re.compile(r"Device: cuda:\d+ (.{1,80}?) :")
_WORK = ("prompt", "model", "sampling", "aimdo", "exception")
_LONGEST_WRAP = 80


class ComfyLog(Reader):
    KIND = "log"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._section = ""  # Of an Error Report.
        self._reported: Event | None = None  # The error at a report's top, which is the last thing that happened.
        self._traceback_stamp: re.Match[str] | None = None
        self._tail = ""  # The end of the text before, in case a phrase was wrapped.
        self._tail_stamp: re.Match[str] | None = None
        self._steps = 0

    def take(self, line: str, line_number: int) -> bool:
        if line.startswith("#") and (self._section or line.startswith("# ComfyUI Error Report")):
            self._enter_section(line.strip("# \n"))
        if self._section == "Attached Workflow":  # A prompt's text can say anything.
            return True
        if self._section in ("Error Details", "Stack Trace"):
            if (event := read_sign(line)) and event.kind in SIGNS:
                self._reported = self._reported or event
            elif "Exception Message" in line or complains(line):
                self.source.add(Event("doubt", line))
            return True
        pieces = _BEFORE_WRITE.split(line) if "-" in line else (line,)
        return sum(self._take_write(piece.strip()) for piece in pieces if piece) > 0

    def _enter_section(self, title: str) -> None:
        if title in ("ComfyUI Error Report", "Attached Workflow", "Additional Context"):
            self._place_reported_error()
        elif title not in ("Error Details", "Stack Trace", "System Information", "Logs"):
            return
        self._section = title

    def _take_write(self, text: str) -> bool:
        if stamp := STAMP.match(text, text.startswith("[")):
            text = text[stamp.end() :].lstrip("] -")
            # The lines of a traceback are one write, with one stamp.
            self._traceback_stamp = stamp if "Traceback" in text or "Exception during" in text else None
        stamp = stamp or self._traceback_stamp

        event = read_sign(text)
        if not event and (event := read_sign(f"{self._tail} {text[:_LONGEST_WRAP]}")):
            stamp = self._tail_stamp
        unmatched = f"{self._tail} {text}"
        if event:  # Only an exception's line goes on to say more.
            unmatched = unmatched.rpartition("processing")[2] if event.kind == "exception" else ""
        self._tail, self._tail_stamp = unmatched[-_LONGEST_WRAP:], stamp
        if "Device: cuda" in text and (device := _DEVICE.search(text)):
            self.source.card("name", device[1])
        # A complaint may share its line with a progress bar or an exception.
        doubt = Event("doubt", text) if not (event and event.kind in (*SIGNS, "aimdo")) and complains(text) else None
        for each in filter(None, (event, doubt)):
            each.time, each.slack = self.source.time_in(stamp[0] if stamp else "")
            self._add(each, raised=each.kind == "exception" or (each is event and "Exception during" in text))
        return bool(event or doubt)

    def _add(self, event: Event, raised: bool) -> None:
        source = self.source
        if event.kind == "start":
            if source.render.first.keys() - {"start"}:
                source.new_run()
            event.text = "ComfyUI starts"
        elif event.kind == "invalid":  # It never ran.
            if source.render.first.keys() <= {"start", "prompt"}:
                source.render.first.pop("prompt", None)
            return
        # "got prompt" is logged when a prompt is queued, so only an end divides two renders. What follows a failed
        # render still belongs to it, until the next one begins.
        elif "end" in source.render.first and (event.kind in _WORK or raised or not source.render.failed):
            source.new_render()
        if event.kind == "lost" and (facts := named_card(event.text)):
            event.card = Card(facts)
        if event.kind == "sampling":
            self._note_progress(event)
        source.render.failed |= raised
        source.add(event)

    def _note_progress(self, bar: Event) -> None:
        """A fatal error is sticky. If sampling gets on after one, it was only quoted, or ComfyUI was restarted."""
        source, render = self.source, self.source.render
        advanced = bar.code > (self._steps if "sampling" in render.first else 0)
        self._steps = bar.code
        if not advanced or render.failed:
            return
        render.worked = bar.time if render.worked is None else render.worked
        if failure := source.open_failure:
            source.open_failure = None
            if not failure.render.failed and all(sign.kind == "fatal" for sign in failure.signs):
                source.failures.pop()
                source.add(Event("doubt", f"{failure.signs[0].text} was quoted, but sampling went on", bar.time))

    def _place_reported_error(self) -> None:
        event, self._reported = self._reported, None
        failure = self.source.open_failure
        if event and not (failure and failure.render is self.source.render):
            self.source.render.failed = True
            self.source.add(event)

    def finish(self) -> list[Source]:
        self._place_reported_error()
        return super().finish()
