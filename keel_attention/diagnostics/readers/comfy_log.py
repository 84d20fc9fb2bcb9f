"""Reads ComfyUI's console, its log files and its Error Report, and splits them into runs and renders."""

import re

from .model import MOST_CARDS, SIGNS, Card, Event, Reader, Source
from .signs import DOUBT, named_card, read_sign
from .timestamps import STAMP, wall_time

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
        self._unfinished = ""  # The end of the line before, in case a phrase was wrapped.
        self._unfinished_stamp: re.Match[str] | None = None
        self._steps = 0

    def take(self, line: str, line_number: int) -> bool:
        if line.startswith("#") and (self._section or line.startswith("# ComfyUI Error Report")):
            self._enter_section(line.strip("# \n"))
        if self._section == "Attached Workflow":  # A prompt's text can say anything.
            return True
        if self._section in ("Error Details", "Stack Trace"):
            event = read_sign(line) or (Event("doubt", line) if DOUBT.search(line) else None)
            if event and event.kind in (*SIGNS, "doubt"):
                self._reported = self._reported or event
            return True
        pieces = _BEFORE_WRITE.split(line) if "-" in line else (line,)
        return sum(self._take_write(piece.strip(), line_number) for piece in pieces if piece) > 0

    def _enter_section(self, title: str) -> None:
        if title == "ComfyUI Error Report":
            self._place_reported_error()
        if title in ("ComfyUI Error Report", "Error Details", "Stack Trace", "System Information", "Logs"):
            self._section = title
        elif title in ("Attached Workflow", "Additional Context"):
            self._place_reported_error()
            self._section = title

    def _take_write(self, text: str, line_number: int) -> bool:
        if stamp := STAMP.match(text, text.startswith("[")):
            text = text[stamp.end() :].lstrip("] -")
            # The lines of a traceback are one write, with one stamp.
            self._traceback_stamp = stamp if "Traceback" in text or "Exception during" in text else None
        stamp = stamp or self._traceback_stamp

        event = read_sign(text)
        if not event and self._unfinished and (event := read_sign(self._unfinished + " " + text[:_LONGEST_WRAP])):
            stamp = self._unfinished_stamp
        self._unfinished, self._unfinished_stamp = "" if event or len(text) < 10 else text[-_LONGEST_WRAP:], stamp
        if not event and DOUBT.search(text):
            event = Event("doubt", text)
        if "Device: cuda" in text and (device := _DEVICE.search(text)):
            self._card({"name": device[1]})
        if event:
            try:
                event.time, event.slack = wall_time(stamp) if stamp else (None, 0)
            except ValueError as error:
                self.source.note(f"the time on line {line_number} is left out: {error}")
            self._add(event, raised="Exception during processing" in text)
        return event is not None

    def _card(self, facts: dict[str, object]) -> Card:
        known = next((card for card in self.source.cards if card.facts == facts), None)
        if known is None and len(self.source.cards) < MOST_CARDS:
            self.source.cards.append(known := Card(facts))
        return known or Card(facts)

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
                failure.render.first.pop("fatal", None)
                for sign in failure.signs:
                    sign.kind, sign.text = "log", f"{sign.text} was quoted, but sampling went on"
        if doubt := render.first.pop("doubt", None):
            doubt.kind = "log"

    def _place_reported_error(self) -> None:
        event, self._reported = self._reported, None
        failure = self.source.open_failure
        if event and not (failure and failure.render is self.source.render):
            self.source.render.failed = True
            self.source.add(event)

    def finish(self) -> list[Source]:
        self._place_reported_error()
        return super().finish()
