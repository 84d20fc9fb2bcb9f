"""Reads Keel's flight record: JSON lines, each with a "type" and a "time". native/safety/render.cpp writes it."""

import json
import re
from typing import Any

from ...safety.fatal_errors import name_error
from .columns import LIMITS
from .model import MEASURES, Card, Event, Reader, Source, number
from .signs import complains, read_sign

Entry = dict[str, Any]

VERSION = 1
_PLAIN = ("node", "attention", "int8", "unobserved", "self_test", "aimdo", "end", "sampler")
_TYPES = ("begin", "sample", "log", "fatal", "aftermath", *_PLAIN)
_CARD_FACTS = ("name", "uuid", "smi_index", "one_of_several", *LIMITS)
_AFTERMATHS = {"device_lost": "lost_unseen", "reboot": "reboot", "process_died": "process_died"}
_LONGEST_FIRST_GAP = 10  # Seconds. Samples come ten times a second, so a longer gap is where the record rotated.
_MOST_RECORDS = 1000
_DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 30 else None)


def parse_entry(line: str) -> Entry | None:
    """None for a line that is not a record's, or that a power cut tore."""
    try:
        entry: Entry = _DECODER.decode(line) if line.startswith("{") else {}
    except (ValueError, RecursionError):
        return None
    if entry.get("type") not in _TYPES or number(entry.get("time")) is None:
        return None
    if entry.get("version", VERSION) != VERSION:
        raise ValueError("it was written by another version of Keel; update Keel to read it")
    return entry


def describe(entry: Entry) -> Event | None:
    """The event that an entry other than a header or a sample stands for, without its time or card."""
    kind, text = entry["type"], str(entry.get("text") or "")
    if kind == "aftermath":
        kind = _AFTERMATHS.get(str(entry.get("kind")))
        return Event(kind) if kind else None
    if kind == "fatal":
        code = int(found[0]) if (found := re.search(r"\d{1,4}", text)) else 0
        return Event(kind, name_error(code), code=code, late=entry.get("again") is True)
    # The recorder asks the driver about every error that the host logs. The line itself proves nothing.
    if kind == "log" and (sign := read_sign(text)) and sign.kind in ("exception", "fatal", "lost"):
        return Event("exception" if "Exception during" in text else "quoted", text, code=sign.code)
    return Event(kind, text.partition("\n")[0])


def reading(sample: Entry) -> dict[str, float]:
    return {key: value for key in MEASURES if (value := number(sample.get(key))) is not None and abs(value) < 1e30}


class Record(Reader):
    """Each render is a source of its own."""

    KIND = "record"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._done: list[Source] = []
        self._id: object = None
        self._offset = 0.0
        self._silent_since: dict[Card, float] = {}
        self._began_lost: set[Card] = set()

    def take(self, line: str, line_number: int) -> bool:
        if entry := parse_entry(line):
            self.add(entry)
        return entry is not None

    def add(self, entry: Entry) -> None:
        if entry["type"] == "begin":
            self._begin(entry)
            return
        source, time = self.source, entry["time"] + self._offset
        render = source.render
        if render.first.keys() == {"begin"} and render.stop == render.start:
            source.start_dropped |= entry["type"] != "aftermath" and time - (render.start or 0) > _LONGEST_FIRST_GAP
        if entry["type"] == "sample":
            render.stop = time
            self._sample(entry, time)
        elif event := describe(entry):
            event.time = time
            event.card = self._card(entry["device"]) if number(entry.get("device")) is not None else None
            if event.kind == "int8" and event.card:
                event.card.facts["int8"] = event
            if event.kind in ("node", "attention"):
                source.place = (event.text, False) if event.kind == "node" else (source.place[0], True)
            render.failed |= event.kind == "exception" or (event.kind == "end" and bool(event.text))
            source.add(event)
            if event.kind == "quoted" or (event.kind in ("log", "exception") and complains(event.text)):
                source.add(Event("doubt", f"the driver did not confirm this: {event.text}", time))

    def _begin(self, header: Entry) -> None:
        if "begin" in self.source.render.first:
            if header.get("id") == self._id:  # The record's second file.
                return
            if len(self._done) == _MOST_RECORDS:
                raise ValueError(f"it holds more than {_MOST_RECORDS} records")
            self._close()
        source = self.source
        self._id, self._offset = header.get("id"), number(header.get("utc_offset")) or 0
        source.add(Event("begin", str(header.get("activity") or "render"), header["time"] + self._offset))
        source.start_dropped = bool(header.get("rotated"))
        if cause := header.get("unobserved"):
            source.add(Event("unobserved", str(cause)))
        devices = header.get("devices")
        for device in devices if isinstance(devices, list) else ():
            if not isinstance(device, dict):
                continue
            card = self._card(device.get("index"))
            card.facts |= {key: device[key] for key in _CARD_FACTS if isinstance(device.get(key), (str, int, float))}
            if "earlier_int8" in device:
                card.facts["earlier_int8"] = True
            if device.get("one_of_several") is False:
                card.facts["smi_index"] = 0
            if device.get("state") == "lost":
                self._began_lost.add(card)
            if isinstance(int8 := device.get("int8"), dict):  # Only a header that was written after the launch.
                launch = number(int8.get("time"))
                card.facts["int8"] = Event("int8", str(int8.get("by")), launch and launch + self._offset)
                source.start_dropped = True

    def _card(self, index: Any) -> Card:
        return self.source.card("index", number(index) or 0)

    def _sample(self, sample: Entry, time: float) -> None:
        source, card, state = self.source, self._card(sample.get("device")), sample.get("state")
        if state == "ok":
            self._silent_since.pop(card, None)
            source.add_reading(card, time, reading(sample))
            source.render.worked = source.render.worked or time
        elif state == "lost":
            since = self._silent_since.setdefault(card, time)
            source.add(Event("lost", "the card no longer answers", since, card=card, late=card in self._began_lost))
            source.render.stop = time
        elif state == "silent" or source.samples:  # A card that never reports anything may be well.
            source.add(Event("doubt", "a sample has no readings", time))
            if state == "silent":
                self._silent_since.setdefault(card, time)

    def _close(self) -> None:
        self._done += super().finish()
        self.source = Source(self.source.name, self.KIND)
        self._silent_since, self._began_lost = {}, set()

    def finish(self) -> list[Source]:
        self._close()
        return self._done
