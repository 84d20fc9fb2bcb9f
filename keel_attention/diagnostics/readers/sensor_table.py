"""Reads the rows of a sensor table, card by card."""

import re
from dataclasses import dataclass, field
from typing import Any

from .columns import IDENTITY, LIMITS, MEASURES, Columns, header_columns, headerless_columns, numbers
from .model import MOST_CARDS, Card, Event, Reader, Source
from .signs import bus_address, named_card, read_sign
from .timestamps import STAMP, wall_time

_LOST = re.compile(r"GPU is lost|GPU requires reset", re.IGNORECASE)
_COMPLAINT = re.compile(r"Unable to determine|No devices were found")  # A spreadsheet pads it out to a row.
_SILENT = re.compile(r"Unknown Error|ERR!")
_BARE = re.compile(r"[\d.]+ ?(W|MiB|MHz|%)?|\[?(N/A|Not Supported)\]?")  # A cell that no line of a log ends in.
# A restarting driver is silent too, but not for as many rows as this, or for so long.
_SILENT_ROWS_TO_LOSS, _SILENT_SECONDS_TO_LOSS = 20, 30
_UNSUPPORTED = re.compile(r"\[?(N/A|Not Supported)\]?|-")
_LONGEST_PAUSE_SECONDS = 30  # Or ten polls, if that is longer.
_SAME_POLL_SECONDS = 0.03  # nvidia-smi asks each card in turn.


@dataclass
class _Track:
    """How one card's rows have gone."""

    card: Card
    rows: int = 0
    rows_in_one_poll: int = 0  # Those that follow the row before at once.
    last_time: float | None = None
    step: float = 0  # From one poll to the next.
    silence: Event | None = None
    silent_rows: int = 0
    lost: bool = False
    measures: set[str] = field(default_factory=set)  # Those that it has given.
    limits: dict[str, float] = field(default_factory=dict)  # Of its last row.


class SensorTable(Reader):
    KIND = "csv"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._columns: Columns | None = None
        self._tracks: dict[str, _Track] = {}
        self._last_track: _Track | None = None
        self._last_line = self._slack = 0.0
        self._ends_in_unit = False

    def take(self, line: str, line_number: int) -> bool:
        text, columns = line.rstrip("\n"), self._columns
        taken = bool(columns and self._take_row(columns, text, line.endswith("\n"), line_number))
        if not taken and (header := header_columns(text)):
            self._columns, taken = header, True
            self.source.kind = "gpu-z" if header.from_gpu_z else self.KIND
        if not taken and not columns and (columns := headerless_columns(text)):
            self._columns = columns
            if not all(columns.names):
                self.source.note("the table has no header, so the columns that their units do not name are left out")
            taken = self._take_row(columns, text, line.endswith("\n"), line_number)
        if not taken and columns and line_number - self._last_line <= 2:
            taken = self._take_complaint(text)
        if taken:
            self._last_line = line_number
        return taken

    def _take_row(self, columns: Columns, text: str, whole: bool, line_number: int) -> bool:
        if _COMPLAINT.search(text) or (cells := columns.cells(text)) is None:
            return False
        ends_in_unit = cells[-1].endswith(("W", "MiB", "MHz", "%", "]"))
        row = dict(zip(columns.names, cells, strict=True))
        if not ends_in_unit and (self._ends_in_unit or not whole):  # The file may have been cut inside the last cell.
            if columns.names[-1] in (*IDENTITY, "timestamp"):
                return False
            del row[columns.names[-1]]
        values = numbers(row, MEASURES)
        stamp = STAMP.fullmatch(written := row.get("timestamp", ""))
        alive = bool(values.keys() - {"memory_mib"})  # The driver can answer for memory from its own books.
        lost = not alive and bool(_LOST.search(text)) and bool(stamp or not written or _LOST.search(written))
        silent = not alive and bool(_SILENT.search(text))
        if not (values or lost or silent or (stamp and _BARE.fullmatch(cells[-1]))):
            return False
        try:
            if written and not stamp and values:
                raise ValueError(f"'{written}' is not a date and time like 2026/08/16 21:04:05.120; use the original")
            time, self._slack = wall_time(stamp) if stamp else (None, 0)
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from None
        self._ends_in_unit |= ends_in_unit and not cells[-1].endswith("]")

        track = self._track(row, may_be_new=not (lost or silent))
        if lost:
            self._lose(track, Event("lost", "the card no longer answers", time, self._slack))
        elif track is None:
            if silent:
                self.source.add(Event("doubt", "a card that the row does not name gave no readings", time))
            return silent
        elif silent:
            self._fall_silent(track, Event("lost", "the card no longer answers", time, self._slack, track.card))
        elif columns.from_gpu_z and alive and not any(values[key] for key in values.keys() - {"memory_mib"}):
            self._fall_silent(track, Event("dead_sensors", "its readings are 0", time, self._slack, track.card))
        else:
            gaps = ((key, row[name]) for key in MEASURES if key not in values for name in MEASURES[key] if name in row)
            stopped = any(key in track.measures or not _UNSUPPORTED.fullmatch(cell) for key, cell in gaps)
            if stopped or _SILENT.search(text) or _LOST.search(text):
                self.source.add(Event("doubt", f"a reading is missing: {text}", time))
            track.measures |= values.keys()
            self._answer(track, time, values, numbers(row, LIMITS))
        return True

    def _track(self, row: dict[str, str], may_be_new: bool) -> _Track | None:
        """The row's card. A lost card's own name may be an error message."""
        identity = next((row[key] for key in IDENTITY if row.get(key)), "")
        if identity in self._tracks:
            return self._tracks[identity]
        if not (may_be_new or identity.isdecimal() or not self._tracks) or len(self._tracks) == MOST_CARDS:
            return next(iter(self._tracks.values())) if len(self._tracks) == 1 and not may_be_new else None
        known: dict[str, Any] = {key: row.get(key, "")[:100] for key in ("name", "uuid")}
        known["bus"] = bus_address(row.get("pci.bus_id", ""))
        facts = {key: value for key, value in known.items() if value and not value.startswith("[")}
        if re.fullmatch(r"\d{1,3}", row.get("index", "")):
            facts["smi_index"] = int(row["index"])
        self.source.cards.append(card := Card(facts))
        return self._tracks.setdefault(identity, _Track(card))

    def _answer(self, track: _Track, time: float | None, values: dict[str, float], limits: dict[str, float]) -> None:
        if silence := track.silence:
            long = time is not None and silence.time is not None and time - silence.time >= _SILENT_SECONDS_TO_LOSS
            # A laptop's card reads 0 whenever it sleeps.
            if silence.kind == "lost" and (long or track.silent_rows >= _SILENT_ROWS_TO_LOSS):
                self._lose(track, silence)
            else:
                self.source.add(Event("doubt", f"{track.silent_rows} row(s) without readings", silence.time))
        if track.lost:
            self.source.new_run()
        track.silence, track.silent_rows, track.lost = None, 0, False
        if time is not None and track.last_time is not None:
            step = time - track.last_time
            if track.step and step > max(10 * track.step, _LONGEST_PAUSE_SECONDS):
                self.source.add(Event("doubt", f"the rows stop for {step:.0f} s", track.last_time))
            if step >= _SAME_POLL_SECONDS:
                track.step = step
            elif not self._slack:
                track.rows_in_one_poll += 1
        track.rows += 1
        track.last_time, self._last_track = time, track
        if track.rows == 1 or limits == track.limits:  # One row alone that differs may be damaged.
            track.card.facts |= limits
        track.limits = limits
        self.source.add_reading(track.card, time, values)

    def _fall_silent(self, track: _Track, event: Event) -> None:
        track.silence = track.silence or event
        track.silent_rows += 1

    def _lose(self, track: _Track | None, event: Event) -> None:
        if track:
            event = track.silence or event
            event.card, track.silence, track.lost = event.card or track.card, None, True
        self.source.add(event)

    def _take_complaint(self, text: str) -> bool:
        """nvidia-smi's own error, which stands where the next row was due, give or take an interval."""
        if not (event := read_sign(text)) or event.kind != "lost":
            return False
        named = named_card(text)
        self._number_cards()
        tracks = [track for track in self._tracks.values() if track.card.could_be(named)]
        track = tracks[0] if len(tracks) == 1 else None
        if track:
            track.card.facts = named | track.card.facts
        elif named:
            event.card = Card(named)
        event.text = "the card no longer answers"
        if stamp := STAMP.match(text):
            event.time, event.slack = wall_time(stamp)
        elif (last := self._last_track) and last.last_time is not None:
            # With a single row the interval is unknown, and nvidia-smi's own is five seconds.
            event.time, event.slack = last.last_time + last.step, (last.step or 5) + self._slack
        self._lose(track, event)
        for each in self._tracks.values():
            each.lost |= track is None and not named
        return True

    def _number_cards(self) -> None:
        for track in self._tracks.values():
            facts = track.card.facts
            anonymous = facts.keys().isdisjoint(("smi_index", "uuid", "bus"))
            track.card.mixed |= anonymous and 3 * track.rows_in_one_poll >= max(track.rows - 1, 1)
            if len(self._tracks) > 1:
                facts["one_of_several"] = True
        if len(self._tracks) > 1 and not any(track.card.mixed for track in self._tracks.values()):
            for position, track in enumerate(self._tracks.values()):  # Each poll lists the cards in their order.
                track.card.facts.setdefault("smi_index", position)

    def finish(self) -> list[Source]:
        for track in self._tracks.values():
            if track.silence:
                self._lose(track, track.silence)
        self._number_cards()
        if any(card.mixed for card in self.source.cards):
            self.source.note("its rows come from several cards and do not say which; add `index` to the query")
        if self._columns and not (self.source.samples or self.source.events):
            self.source.note("the table has no rows", blind=True)
        return super().finish()
