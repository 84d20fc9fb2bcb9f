"""Picks the one failure to answer about, and finds its render and its card in each source."""

import math
from dataclasses import dataclass, field
from typing import Any

from ...safety.fatal_errors import UNKNOWN_ERROR
from ..readers.model import AFTERMATH_SECONDS, SAME_FAILURE_SECONDS, SIGNS, Card, Event, Failure, Render, Source

_NOTICING_SECONDS = 5  # How long after a render's end its failure may show elsewhere.
_RECOVERY_SECONDS = 30  # A card that answers later than this after an error may have been rebooted.
Answer = tuple[float | None, dict[str, float]]


@dataclass
class Case:
    sources: list[Source]
    failures: list[Failure] = field(default_factory=list)  # At most one from each source.
    earlier: list[Failure] = field(default_factory=list)
    signs: list[Event] = field(default_factory=list)  # The gravest first.
    kind: str = "none"
    noticed: float | None = None  # The first time at which anything was seen to be wrong.
    gone: float | None = None  # The card was lost after `alive`, and no later than this.
    alive: Answer | None = None
    alive_source: Source | None = None
    cards: dict[Source, Card] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # Of the card.
    renders: dict[Source, Render] = field(default_factory=dict)

    def first(self, *kinds: str) -> Event | None:
        return next((sign for sign in self.signs if sign.kind in kinds), None)

    def first_sign_in(self, source: Source) -> Event | None:
        return next((failure.signs[0] for failure in self.failures if failure.source is source), None)


def _went_well_between(sources: list[Source], start: float, stop: float) -> bool:
    renders = (render for source in sources for render in source.renders if render.ended_well())
    return any(render.worked is not None and start < render.worked < stop for render in renders)


def _latest_failure(sources: list[Source]) -> list[Failure]:
    """What each source has to say about it."""
    untimed = [source.failures[-1] for source in sources if source.failures and source.failures[-1].time is None]
    timed = [(each.time, each) for source in sources for each in source.failures if each.time is not None]
    timed = sorted((pair for pair in timed if all(pair[1].source is not u.source for u in untimed)), key=lambda p: p[0])
    if not timed:
        return untimed
    time, anchor = timed[-1]
    # A sign that only reports an outcome belongs to the failure before it.
    chosen: dict[Source, Failure] = {}
    for earlier_time, earlier in reversed(timed[:-1]):
        if (
            not anchor.late
            or time - earlier_time > AFTERMATH_SECONDS
            or _went_well_between(sources, earlier_time, time)
        ):
            break
        chosen[anchor.source] = anchor
        time, anchor = earlier_time, earlier
    chosen[anchor.source] = anchor
    since = max(time - SAME_FAILURE_SECONDS, (anchor.render.worked or 0) - _NOTICING_SECONDS)
    for other_time, other in reversed(timed):
        if since <= other_time <= time and not anchor.source.kind == other.source.kind == "record":
            chosen.setdefault(other.source, other)
    return sorted([*chosen.values(), *untimed], key=lambda failure: (failure.late, sources.index(failure.source)))


def stopped_first(cards: list[Card]) -> Card | None:
    """The card whose readings end clearly before the others'."""
    ends = sorted(((card.last_answer(math.inf) or (None,))[0] or math.inf, place) for place, card in enumerate(cards))
    return cards[ends[0][1]] if len(ends) > 1 and ends[0][0] + _NOTICING_SECONDS < ends[1][0] < math.inf else None


def _find_card(case: Case) -> None:
    blamed = [sign.card for sign in case.signs if sign.card]
    for card in blamed[:1]:
        case.facts |= card.facts
    failed_first = sorted(case.sources, key=lambda source: case.first_sign_in(source) is None)
    for source in failed_first:
        if source.kind == "record" and source not in case.renders and not case.facts:
            continue  # Another render's card need not be this one's.
        fitting = [card for card in source.cards if card.could_be(case.facts) and not card.mixed]
        if len(fitting) > 1:
            busy = [card for card in fitting if card in blamed] or [card for card in fitting if "int8" in card.facts]
            fitting = busy[:1] or [card for card in [stopped_first(fitting)] if card]
        for card in fitting:
            case.cards[source] = card
            case.facts = card.facts | case.facts


def _last_answer(case: Case, limit: float) -> tuple[Answer, Source] | None:
    found = [(answer, source) for source, card in case.cards.items() if (answer := card.last_answer(limit))]
    return max(found, key=lambda pair: pair[0][0] or 0, default=None)


def _classify(case: Case) -> None:
    error = next((sign for sign in case.signs if sign.kind == "fatal" and sign.code == UNKNOWN_ERROR), None)
    if error and error.time is not None:
        # Error 999 is how a lost card looks from inside CUDA, unless the card is seen to answer afterwards.
        settled = error.time + error.slack + 1
        if (later := _last_answer(case, settled + _RECOVERY_SECONDS)) and (later[0][0] or 0) > settled:
            error = None
    proofs = [sign for sign in case.signs if sign.kind == "lost"]
    hints = [sign for sign in case.signs if sign.kind == "dead_sensors" or sign is error]
    if case.first("lost", "lost_unseen"):
        case.kind = "lost"
    elif case.first("reboot"):
        case.kind = "reboot"
    else:
        case.kind = "probably_lost" if hints else "driver_timeout" if case.first("timeout") else "fatal_error"
    if case.kind in ("lost", "probably_lost"):
        dating = proofs if any(not sign.late and sign.time is not None for sign in proofs) else proofs + hints
        case.gone = min((sign.time + sign.slack for sign in dating if sign.time is not None), default=None)


def _render_at(source: Source, time: float | None, late: bool) -> Render | None:
    """For a source that does not show the failure itself."""
    for render in reversed(source.renders):
        if render.first.keys() <= {"start", "log"}:
            continue
        if time is None or render.start is None or render.stop is None:
            return None if render.ended_well() else render
        if render.start <= time:
            # A log may be silent for a long step. A record never is.
            patient = late or (render.is_cut_short() and source.kind != "record")
            grace = AFTERMATH_SECONDS if patient else SAME_FAILURE_SECONDS
            return render if time <= render.stop + (_NOTICING_SECONDS if render.ended_well() else grace) else None
    return None


def _find_renders(case: Case) -> None:
    case.renders = {failure.source: failure.render for failure in case.failures}
    late = bool(case.failures) and all(failure.late for failure in case.failures)
    for source in case.sources:
        # One record answers, and never one that holds another failure.
        ruled_out = source.kind == "record" and (source.failures or any(each.kind == "record" for each in case.renders))
        if source not in case.renders and not ruled_out and (render := _render_at(source, case.noticed, late)):
            case.renders[source] = render


def build(sources: list[Source]) -> Case:
    # The most exact witness first, and of several records the newest.
    ranked = sorted(sources, key=lambda each: (each.kind != "record", each.kind, -(each.renders[0].start or 0)))
    case = Case(ranked, _latest_failure(ranked))
    case.earlier = [
        each for source in ranked for each in source.failures if each not in case.failures and not each.late
    ]
    case.signs = sorted((sign for each in case.failures for sign in each.signs), key=lambda s: SIGNS.index(s.kind))
    case.noticed = min((sign.time for sign in case.signs if sign.time is not None), default=None)
    if case.failures:
        _find_renders(case)
    else:
        records = [source for source in ranked if source.kind == "record"]
        case.renders = {each: each.renders[-1] for each in ranked if each not in records[1:]}
    _find_card(case)
    if case.failures:
        _classify(case)
    limit = case.gone or (case.noticed if case.noticed is not None else math.inf)
    if case.kind == "reboot" and case.noticed is not None:
        limit += 1  # A record's last sample and its end have one time.
    if found := _last_answer(case, limit):
        stale = found[0][0] is not None and limit < math.inf and limit - found[0][0] > AFTERMATH_SECONDS
        case.alive, case.alive_source = (None, None) if stale else found
    return case
