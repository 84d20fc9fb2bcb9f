"""Reads Windows events as Event Viewer saves them (text, CSV, XML), and as wevtutil and PowerShell list them."""

import csv
import re
from dataclasses import dataclass
from xml.etree import ElementTree

from ...safety.shutdowns import CRASH_EVENTS, SHUTDOWN_EVENTS, event_key
from .crash_dump import bug_check
from .model import Event, Reader, Source
from .signs import complains
from .timestamps import STAMP

_TROUBLED = ("nvlddmkm", "Display", "DxgKrnl", "WHEA-Logger", "BugCheck", "WER-SystemErrorReporting")
_PROVIDER = re.compile(rf"(Microsoft-Windows-)?({'|'.join(_TROUBLED)}|EventLog|Winlogon|Kernel-Power|Kernel-General)")
# Labels are in the user's language, so a field is known by its value.
_FIELDS = {"provider": _PROVIDER, "id": re.compile(r"\d{1,5}"), "written": re.compile(r"\d+[-/.] ?\d+[-/.].*:.*")}
_LABELLED = re.compile(r"[^:\uff1a]{1,40}[:\uff1a]\s*(.{0,100})")
_OPENING = re.compile(r"Log Name:|TimeCreated *: |[^:\uff1a]{1,40}[:\uff1a]\s*(System|Application)$")
_TABLE_ROW = re.compile(r'[^,;\t]{1,30}([,;\t])"?\d+[-/.] ?\d+[-/.]')
_OTHER_LOG = re.compile(r"\[(20|IN)|got prompt")
_LONGEST_EVENT, _LONGEST_DESCRIPTION, _MOST_EVENTS = 200_000, 60, 10_000


@dataclass
class WindowsEvent:
    provider: str = ""
    id: str = ""
    written: str = ""
    text: str = ""
    lines: int = 0


def _from_xml(element: ElementTree.Element) -> WindowsEvent:
    written = next((each.get("SystemTime", "") for each in element.iterfind("{*}System/{*}TimeCreated")), "")
    data = [f"{each.get('Name', '')} {each.text or ''}" for each in element.iterfind("{*}EventData/{*}Data")]
    return WindowsEvent(*event_key(element), written, " ".join(data))


def _table_row(text: str) -> WindowsEvent | None:
    """Its columns are the level, the time, the provider, the id, the category and the description."""
    cells = next(csv.reader([text[:10_000]], delimiter=row[1])) if (row := _TABLE_ROW.match(text)) else []
    fits = len(cells) > 3 and cells[3].isdecimal()
    return WindowsEvent(cells[2], cells[3], cells[1], " ".join(cells[5:])) if fits else None


def _meaning(found: WindowsEvent) -> Event | None:
    provider, identifier, text = found.provider.removeprefix("Microsoft-Windows-"), found.id, found.text
    name = f"{provider} event {identifier}"
    if (provider == "nvlddmkm" and "TDR" in text) or (identifier == "4101" and "nvlddmkm" in text):
        return Event("timeout", f"{name} (TDR)")
    if provider == "nvlddmkm" and identifier:
        return Event("fatal", f"{name} (an error in the driver)")
    if provider in ("BugCheck", "WER-SystemErrorReporting") and (code := re.search(r"0x([0-9a-fA-F]{8})\b", text)):
        event = bug_check(int(code[1], 16))
    elif (provider, identifier) in CRASH_EVENTS:
        code = re.search(r"BugcheckCode\W+([1-9]\d{0,9})", text)
        event = bug_check(int(code[1])) if code else Event("reboot", f"{name} (no clean shutdown)")
    elif "LiveKernelEvent" in text and (code := re.search(r"(?:P1:?|Not available \S*)\s+([0-9a-f]{1,8})\b", text)):
        event = bug_check(int(code[1], 16), live=True)
    elif (provider, identifier) in SHUTDOWN_EVENTS:
        return Event("start", "Windows shuts down in order")
    else:
        line = next(filter(complains, text.split("\n")), "")
        unclear = not identifier or (not provider and identifier in ("41", "4101", "6008"))
        return Event("doubt", f"{name}: {line}".strip(": ")) if line or unclear or provider in _TROUBLED else None
    event.late = True
    return event


class WindowsEvents(Reader):
    KIND = "events"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._open: WindowsEvent | None = None  # Its description may go on.
        self._xml = ""
        self._events: list[Event] = []

    def take(self, line: str, line_number: int) -> bool:
        # A copy as text repeats each event as XML.
        if self._xml or ("<Event " in line and not (self._open and self._open.id)):
            self._take_xml(line)
            return True
        text = line.rstrip()
        value = found[1] if (found := _LABELLED.match(text)) else ""
        if row := _table_row(text):
            self._close()
            self._open = row
            return True
        if _OPENING.match(text) or (_PROVIDER.fullmatch(value) and (not self._open or self._open.provider)):
            self._close()
            self._open = WindowsEvent()
        return self._extend(self._open, text, value) if self._open else bool(re.match(r"<\?xml|</?Events", text))

    def _extend(self, event: WindowsEvent, text: str, value: str) -> bool:
        event.lines += 1
        field = next((name for name, look in _FIELDS.items() if look.fullmatch(value)), None)
        if field and not getattr(event, field):
            setattr(event, field, value)
        elif event.lines > _LONGEST_DESCRIPTION or (event.lines > 6 and not event.id) or _OTHER_LOG.match(text):
            self._close()
            return False
        else:
            event.text += "\n" + text[:500]
        return True

    def _take_xml(self, line: str) -> None:
        *whole, rest = (self._xml + line).split("</Event>")
        for text in whole:
            try:
                self._add(_from_xml(ElementTree.fromstring(text[text.index("<Event ") :] + "</Event>")))
            except (ElementTree.ParseError, ValueError):
                self.source.note("an event's XML is damaged")
        # The end of a long line may be the start of a tag.
        self._xml = rest if "<Event " in rest or not line.endswith("\n") else ""
        if len(self._xml) > _LONGEST_EVENT:
            self._take_xml("</Event>\n")

    def _close(self) -> None:
        if self._open:
            self._add(self._open)
        self._open = None

    def _add(self, found: WindowsEvent) -> None:
        if not (event := _meaning(found)):
            self.source.events += 1
            return
        if STAMP.fullmatch(found.written):  # Any more text may be a word for the afternoon.
            event.time, event.slack = self.source.time_in(found.written)
        elif found.written:
            self.source.note(f"a time is left out: '{found.written}' is not understood; save the events as XML")
        if len(self._events) < _MOST_EVENTS:
            self._events.append(event)
        else:
            self.source.note(f"only the first {_MOST_EVENTS:,} events about the GPU are read")

    def finish(self) -> list[Source]:
        self._close()
        if "<Event " in self._xml:
            self.source.note("an event's XML never ends")
        for event in sorted(self._events, key=lambda event: event.time or 0):  # Windows lists the newest first.
            if event.kind == "start":
                self.source.new_run()
            self.source.add(event)
        return super().finish()
