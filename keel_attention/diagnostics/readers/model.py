"""What every reader makes of a file: its cards, its renders, and the failures among them.

Times are seconds on the wall clock. Whatever a file's size, a source keeps a bounded number of events.
"""

import math
from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from .timestamps import find_time

# The kinds of event that show a failure, the gravest first. "lost_unseen" is a loss that was only found afterwards,
# "dead_sensors" a card whose readings all fell to zero, and "timeout" a driver that gave up waiting for its card.
SIGNS = ("lost", "lost_unseen", "reboot", "dead_sensors", "timeout", "fatal")
MEASURES = {"power_w": "W", "temperature_c": "C", "clock_mhz": "MHz", "memory_mib": "MiB"}
SAME_FAILURE_SECONDS = 300
AFTERMATH_SECONDS = 3600  # How much later a sign may come that only reports the outcome.
MOST_CARDS = 64
EVENTS_BEFORE, EVENTS_AFTER = 30, 10
_RENDERS_KEPT, _FAILURES_KEPT, _NOTES_KEPT, _TEXT_KEPT = 500, 100, 8, 200


def number(value: Any) -> float | None:
    """A finite number from a file, else None."""
    return value if type(value) in (int, float) and -1e300 < value < 1e300 else None


@dataclass(eq=False)
class Card:
    """One card as one source knows it. In `facts`, "smi_index" is nvidia-smi's number and "index" is CUDA's."""

    facts: dict[str, Any]
    mixed: bool = False  # Its readings may be those of several cards.
    _times: "array[float]" = field(default_factory=lambda: array("d"))
    _values: "array[float]" = field(default_factory=lambda: array("f"))
    _untimed: dict[str, float] | None = None

    def add(self, time: float | None, reading: dict[str, float]) -> None:
        if time is None:
            self._untimed = reading
        else:
            self._times.append(time)
            self._values.extend([reading.get(key, math.nan) for key in MEASURES])

    def last_answer(self, limit: float) -> tuple[float | None, dict[str, float]] | None:
        """The time and the values of the last reading that came no later than `limit`."""
        last = max(((time, row) for row, time in enumerate(self._times) if time <= limit), default=None)
        if last is None:
            return None if self._untimed is None else (None, self._untimed)
        values = self._values[last[1] * len(MEASURES) : (last[1] + 1) * len(MEASURES)]
        return last[0], {key: value for key, value in zip(MEASURES, values, strict=True) if math.isfinite(value)}

    def could_be(self, facts: dict[str, Any]) -> bool:
        for key in ("uuid", "bus", "smi_index"):
            if key in self.facts and key in facts:
                return bool(self.facts[key] == facts[key])
        if "name" in self.facts and "name" in facts:
            return bool(self.facts["name"] == facts["name"])
        return not facts.get("smi_index")  # What has no number may be the first card, but not a later one.


@dataclass(slots=True, eq=False)
class Event:
    kind: str
    text: str = ""
    time: float | None = None  # It happened between this and `slack` seconds later.
    slack: float = 0
    card: Card | None = None
    code: int = 0  # The CUDA error, for "fatal".
    late: bool = False  # It reports the outcome of something earlier, as the first event after a reboot does.
    uptime: float | None = None  # Where there is no time, this still tells how far apart two events are.
    order: int = 0  # Its place in the source.

    def seconds_after(self, other: "Event") -> float | None:
        for mine, theirs in ((self.time, other.time), (self.uptime, other.uptime)):
            if mine is not None and theirs is not None:
                return mine - theirs
        return None


@dataclass(eq=False)
class Render:
    """One render's events, or those of a stretch in which none is known to run."""

    first: dict[str, Event] = field(default_factory=dict)  # Of each kind.
    recent: deque[Event] = field(default_factory=lambda: deque(maxlen=EVENTS_BEFORE + EVENTS_AFTER))
    start: float | None = None
    stop: float | None = None  # The last time that the source gives for it.
    worked: float | None = None  # The first time at which its card is seen to work.
    failed: bool = False

    def ended_well(self) -> bool:
        return "end" in self.first and not self.failed

    def is_cut_short(self) -> bool:
        began = not self.first.keys().isdisjoint(("begin", "prompt", "model", "sampling"))
        return began and self.first.keys().isdisjoint(("end", "process_died"))


@dataclass(eq=False)
class Failure:
    """The signs in one source that belong together."""

    source: "Source"
    render: Render  # The one in which the first of them came.
    signs: list[Event]
    last: Event
    context: list[Event]
    room: int = EVENTS_AFTER

    @property
    def time(self) -> float | None:
        return next((sign.time for sign in self.signs if sign.time is not None), None)

    @property
    def late(self) -> bool:
        return all(sign.late for sign in self.signs)

    def takes(self, sign: Event) -> bool:
        gap = sign.seconds_after(self.last)
        # A sticky error comes back whenever the user tries again.
        repeats = sign.late or (sign.kind, sign.code) == (self.last.kind, self.last.code)
        return gap is None or abs(gap) <= (AFTERMATH_SECONDS if repeats else SAME_FAILURE_SECONDS)


class Source:
    """One kind of evidence in one file."""

    def __init__(self, name: str, kind: str) -> None:
        self.name, self.kind = name, kind
        self.cards: list[Card] = []
        self.render = Render()
        self.renders = deque([self.render], maxlen=_RENDERS_KEPT)
        self.failures: deque[Failure] = deque(maxlen=_FAILURES_KEPT)
        self.open_failure: Failure | None = None  # The one that further signs may belong to.
        self.samples = self.events = 0
        self.peaks: dict[str, float] = {}
        self.notes: list[str] = []  # What was not understood.
        self.blind = False  # So much was not understood that it does not show what is absent.
        self.doubt: Event | None = None  # The first complaint in the last render that has one.
        self.start_dropped = False
        # A record's current node, and whether Keel has seen any of its attention; and the same at the failure.
        self.place = self.failed_in = "", False

    def new_render(self) -> None:
        if self.render.first:
            self.render = Render()
            self.renders.append(self.render)

    def new_run(self) -> None:
        """The program or the machine started afresh."""
        self.new_render()
        self.open_failure = None

    def card(self, key: str, value: Any) -> Card:
        known = next((card for card in self.cards if card.facts.get(key) == value), None)
        if known is None and len(self.cards) < MOST_CARDS:
            self.cards.append(Card({key: value}))
        return known or self.cards[-1]

    def time_in(self, text: str) -> tuple[float | None, float]:
        try:
            return find_time(text)
        except ValueError as error:
            self.note(f"a time is left out: {error}")
            return None, 0

    def note(self, text: str, blind: bool = False) -> None:
        self.blind |= blind
        if text not in self.notes and len(self.notes) < _NOTES_KEPT:
            self.notes.append(text)

    def add_reading(self, card: Card, time: float | None, reading: dict[str, float]) -> None:
        card.add(time, reading)
        self.samples += 1
        for key in ("power_w", "temperature_c"):
            if key in reading and reading[key] > self.peaks.get(key, -math.inf):
                self.peaks[key] = reading[key]

    def add(self, event: Event) -> None:
        render = self.render
        event.text = event.text.partition("\n")[0][:_TEXT_KEPT]
        if event.time is not None:
            render.start = event.time if render.start is None else render.start
            render.stop = event.time
        previous = render.recent[-1] if render.recent else None
        repeats = previous and (previous.kind, previous.text, previous.card) == (event.kind, event.text, event.card)
        event.order = self.events
        if event.kind in SIGNS:
            repeats = self._add_sign(event)
        if repeats:
            return
        self.events += 1
        if render.first.setdefault(event.kind, event) is event and event.kind in ("doubt", "aimdo"):
            self.doubt = event
        render.recent.append(event)
        if (failure := self.open_failure) and failure.room > 0:
            failure.context.append(event)
            failure.room -= 1

    def _add_sign(self, sign: Event) -> bool:
        """Returns whether it says nothing new."""
        failure = self.open_failure
        if failure is None or not (self.kind == "record" or failure.takes(sign)):
            self.open_failure = Failure(self, self.render, [sign], sign, list(self.render.recent)[-EVENTS_BEFORE:])
            self.failures.append(self.open_failure)
            self.failed_in = self.place
            return False
        failure.last = sign
        known = any((each.kind, each.text) == (sign.kind, sign.text) for each in failure.signs)
        crowded = sum(each.kind == sign.kind for each in failure.signs) >= EVENTS_AFTER
        if not (known or crowded):
            failure.signs.append(sign)
        return known or crowded


class Reader:
    """Takes the lines of one format from a file that may hold several."""

    KIND = ""

    def __init__(self, name: str) -> None:
        self.source = Source(name, self.KIND)

    def take(self, line: str, line_number: int) -> bool:
        """Returns whether the line is this reader's. It ends in a newline unless the file was cut there."""
        raise NotImplementedError

    def finish(self) -> list[Source]:
        source = self.source
        return [source] if source.events or source.samples or source.notes else []
