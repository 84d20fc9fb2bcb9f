"""Reads Windows events as Event Viewer saves them (text, CSV, XML), and as wevtutil and PowerShell list them."""

import csv
import re
from dataclasses import dataclass
from xml.etree import ElementTree

from .crash_dump import bug_check
from .model import Event, Reader, Source
from .timestamps import find_time

_LABELS = {
    **dict.fromkeys(("Source", "ProviderName"), "provider"),
    **dict.fromkeys(("Date", "TimeCreated"), "written"),
    **dict.fromkeys(("Event ID", "Id"), "id"),
}
_LABELLED = re.compile(rf"({'|'.join(_LABELS)}) *:\s+(\S.*)")
_OPENING = re.compile(r"Log Name:|Event\[\d+\]|TimeCreated *: ")
_TABLE_HEADER = re.compile(r"Level([,\t])Date and Time\1Source\1Event ID")
_LONGEST_EVENT, _LONGEST_DESCRIPTION, _MOST_EVENTS = 200_000, 60, 10_000
_WENT_DOWN = {("Kernel-Power", "41"), ("EventLog", "6008")}
# With Fast Startup, a shutdown only signs the user out.
_SHUT_DOWN = {("Kernel-General", "13"), ("EventLog", "6006"), ("Winlogon", "7002")}


@dataclass
class WindowsEvent:
    provider: str = ""
    id: str = ""
    written: str = ""
    text: str = ""
    lines: int = 0

    @property
    def key(self) -> tuple[str, str]:
        return self.provider.removeprefix("Microsoft-Windows-"), self.id

    def shows_crash(self) -> bool:
        """Windows logs these when it starts after anything but a shutdown."""
        return self.key in _WENT_DOWN

    def shows_shutdown(self) -> bool:
        return self.key in _SHUT_DOWN


def from_xml(element: ElementTree.Element) -> WindowsEvent:
    def attribute(tag: str, name: str) -> str:
        return next((found.get(name, "") for found in element.iterfind(f"{{*}}System/{{*}}{tag}")), "")

    data = [f"{each.get('Name', '')} {each.text or ''}" for each in element.iterfind("{*}EventData/{*}Data")]
    identifier = element.findtext("{*}System/{*}EventID", "").strip()
    return WindowsEvent(
        attribute("Provider", "Name"), identifier, attribute("TimeCreated", "SystemTime"), " ".join(data)
    )


def _meaning(found: WindowsEvent) -> Event | None:
    (provider, identifier), text = found.key, found.text
    name = f"{provider} event {identifier}"
    if provider == "nvlddmkm" or (provider == "Display" and identifier == "4101" and "nvlddmkm" in text):
        if provider == "Display" or "TDR" in text:
            return Event("timeout", f"{name} (TDR)")
        return Event("fatal", f"{name} (an error in the driver)")
    if provider in ("BugCheck", "WER-SystemErrorReporting") and (code := re.search(r"0x([0-9a-fA-F]{8})\b", text)):
        event = bug_check(int(code[1], 16))
    elif found.shows_crash():
        code = re.search(r"BugcheckCode\W+([1-9]\d{0,9})", text)
        event = bug_check(int(code[1])) if code else Event("reboot", f"{name} (no clean shutdown)")
    elif "LiveKernelEvent" in text and (code := re.search(r"(?:P1:?|Not available \S*) +([0-9a-f]{1,8})\b", text)):
        event = bug_check(int(code[1], 16), live=True)
    elif provider == "WHEA-Logger" or re.search("nvlddmkm|LiveKernelEvent|nvcuda", text):
        return Event("doubt", name)
    else:
        return Event("start", "Windows shuts down in order") if found.shows_shutdown() else None
    event.late = True
    return event


class WindowsEvents(Reader):
    KIND = "events"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._open: WindowsEvent | None = None  # Its description may go on.
        self._xml = ""
        self._delimiter = ""
        self._events: list[Event] = []
        self._read = 0

    def take(self, line: str, line_number: int) -> bool:
        # A copy as text repeats each event as XML.
        if self._xml or ("<Event " in line and not (self._open and self._open.id)):
            self._take_xml(line)
            return True
        text = line.rstrip()
        if header := _TABLE_HEADER.match(text):
            self._delimiter = header[1]
        elif self._delimiter and (row := self._table_row(text)):
            self._close()
            self._open = row
        elif _OPENING.match(text) or (not self._open and text.startswith("Source:")):
            self._close()
            self._open = WindowsEvent()
            self._extend(self._open, text)
        elif self._open:
            return self._extend(self._open, text)
        else:
            return text.startswith(("<?xml", "<Events", "</Events"))
        return True

    def _table_row(self, text: str) -> WindowsEvent | None:
        cells = next(csv.reader([text[:10_000]], delimiter=self._delimiter))
        if len(cells) < 4 or not cells[3].isdecimal():
            return None
        return WindowsEvent(cells[2], cells[3], cells[1], " ".join(cells[5:]))

    def _extend(self, event: WindowsEvent, text: str) -> bool:
        event.lines += 1
        if (found := _LABELLED.match(text)) and not getattr(event, _LABELS[found[1]]):
            setattr(event, _LABELS[found[1]], found[2][:100])
        elif event.lines > _LONGEST_DESCRIPTION or (event.lines > 6 and not event.id) or text[:3] in ("[20", "[IN"):
            self._close()  # Something else follows the events.
            return False
        else:
            event.text += " " + text[:500]
        return True

    def _take_xml(self, line: str) -> None:
        *whole, rest = (self._xml + line).split("</Event>")
        for text in whole:
            try:
                self._add(from_xml(ElementTree.fromstring(text[text.index("<Event ") :] + "</Event>")))
            except (ElementTree.ParseError, ValueError):
                self.source.note("an event's XML is damaged", blind=True)
        # The end of a long line may be the start of a tag.
        self._xml = rest if "<Event " in rest or not line.endswith("\n") else ""
        if len(self._xml) > _LONGEST_EVENT:
            self.source.note("an event's XML never ends", blind=True)
            self._xml = ""

    def _close(self) -> None:
        found, self._open = self._open, None
        if found and found.provider and found.id:
            self._add(found)
        elif found and found.id:
            self.source.note("an event does not name its source", blind=True)

    def _add(self, found: WindowsEvent) -> None:
        self._read += 1
        if not (event := _meaning(found)):
            return
        try:
            event.time, event.slack = find_time(found.written)
        except ValueError as error:
            self.source.note(f"an event's time is left out: {error}")
        if len(self._events) < _MOST_EVENTS:
            self._events.append(event)
        else:
            self.source.note(f"only the first {_MOST_EVENTS:,} events about the GPU are read", blind=True)

    def finish(self) -> list[Source]:
        self._close()
        if "<Event " in self._xml:
            self.source.note("an event's XML never ends", blind=True)
        for event in sorted(self._events, key=lambda event: event.time or 0):  # Windows lists the newest first.
            if event.kind == "start":
                self.source.new_run()
            self.source.add(event)
        if self._read and not self._events:
            self.source.add(Event("log", f"{self._read} event(s), none about the GPU or a crash"))
        return super().finish()
