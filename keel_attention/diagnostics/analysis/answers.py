"""The three questions. Each answer is what the files show, or that they cannot tell."""

from itertools import pairwise

from ... import command_line
from ...safety.fatal_errors import UNKNOWN_ERROR
from .. import advice
from ..readers.model import MEASURES, Event, Render, Source
from ..readers.timestamps import format_time
from .case import Answer, Case, stopped_first

_CANNOT_TELL = "These files cannot tell"


def _when(time: float | None) -> str:
    return "at an unknown time" if time is None else f"at {format_time(time)}"


def _answer(value: str, *sentences: str) -> dict[str, str]:
    return {"answer": value, "text": " ".join(filter(None, sentences))}


def describe_reading(reading: Answer) -> str:
    return ", ".join(f"{value:.0f} {MEASURES[key]}" for key, value in reading[1].items())


def _last_sign_of_life(case: Case) -> str:
    if not case.alive:
        return ""
    values = describe_reading(case.alive)
    return f"It last answered {_when(case.alive[0])}" + (f" ({values})." if values else ".")


def _shows_health(source: Source) -> bool:
    """Whether a card answered, a render ended well, or the driver or ComfyUI started. Windows' events show none."""
    well = (render.ended_well() or render.first.keys() & {"start", "process_died"} for render in source.renders)
    return source.kind != "events" and bool(source.peaks or any(well))


def _obstacles(case: Case) -> list[str]:
    """The all-clear needs evidence of health, with no complaint and nothing that was not understood."""
    found = []
    for source in case.sources:
        cut = [render for render in source.renders if render.is_cut_short()]
        # A lost card can raise any error, so only its readings or a later render of the same process clear one.
        last = [*(each for each, later in pairwise(source.renders) if "start" in later.first), source.render]
        errors = [each.first["exception"] for each in last if "exception" in each.first and not source.peaks]
        found += [f"{source.name} shows trouble: {each.text}." for each in [source.doubt, *errors[-1:]] if each]
        if stopped_first(source.cards):
            found.append(f"In {source.name}, one card's readings stop before the others'.")
        found += [f"{source.name}: {note.rstrip('.')}." for note in source.notes]
        if cut:
            cause = "It is still running, the console was closed, or the process or the machine went down"
            found.append(f"{source.name} stops in the middle of a render, {_when(cut[-1].stop)}. {cause}.")
    healthy = any(map(_shows_health, case.sources))
    return found if found or healthy else ["Nothing in them shows a card that works or a render that ends well."]


def _no_failure(case: Case) -> dict[str, str]:
    if obstacles := _obstacles(case):
        return _answer(
            "unknown", f"{_CANNOT_TELL}.", *obstacles[:5], _last_sign_of_life(case).replace("It", "The card")
        )
    died = any("process_died" in render.first for render in case.renders.values())
    return _answer(
        "none",
        "These files show no lost GPU and no fatal CUDA error.",
        _last_sign_of_life(case),
        "The process ended before the render did, and nothing shows a crash of the machine." if died else "",
    )


def _headline(case: Case) -> tuple[str, Event]:
    sign = case.signs[0]
    several = case.facts.get("one_of_several") is True or case.facts.get("smi_index")
    card = advice.name_device(case.facts) if several else "The card"
    if sign.kind == "lost":
        gone = "" if case.gone is None else f" It was gone by {format_time(case.gone)}."
        return f"{card[0].upper()}{card[1:]} was lost: {sign.text.rstrip('.')}.{gone}", sign
    if sign.kind == "lost_unseen":
        return "The process died, and the card was found lost afterwards.", sign
    if sign.kind == "reboot":
        proof = f": {sign.text}, logged {_when(sign.time)}" if sign.text else " during the render"
        if timeout := case.first("timeout"):
            return (
                f"The driver timed out {_when(timeout.time)} ({timeout.text}), and the machine went down{proof}.",
                sign,
            )
        unclear = "" if len(case.signs) > 1 or "VIDEO" in sign.text else " Nothing shows whether the card failed first."
        return f"The machine went down{proof}.{unclear}", sign
    if case.kind == "probably_lost":
        sign = next(each for each in case.signs if each.kind == "dead_sensors" or each.code == UNKNOWN_ERROR)
        proof = "CUDA error 999, which a lost card gives, came" if sign.code else "its readings fell to 0"
        return f"The card was probably lost: {proof} {_when(sign.time)}.", sign
    what = f"The driver timed out: {sign.text}" if sign.kind == "timeout" else sign.text
    return f"{what} came {_when(sign.time)}. Nothing shows that the card itself was lost.", sign


def failure(case: Case) -> dict[str, str]:
    if not case.failures:
        return _no_failure(case)
    headline, told = _headline(case)
    others = {sign.text: None for sign in case.signs if sign.kind != told.kind and sign.text not in headline}
    untimed = [each.source.name for each in case.failures if each.time is None and len(case.failures) > 1]
    earlier = sorted(case.earlier, key=lambda each: each.time or 0)
    return _answer(
        case.kind,
        headline,
        "" if case.kind == "fatal_error" else _last_sign_of_life(case),
        f"With it came: {'; '.join(list(others)[:4])}." if others else "",
        f"{untimed[0]} gives no time, so it is only assumed to show the same failure." if untimed else "",
        f"This is the latest of {len(earlier) + 1} failures; the one before was {_when(earlier[-1].time)} "
        f"({earlier[-1].signs[0].text or 'a crash'})."
        if earlier
        else "",
    )


def _came_first(case: Case, source: Source, event: Event) -> bool:
    if sign := case.first_sign_in(source):
        return event.order < sign.order
    return event.time is None or case.noticed is None or event.time <= (case.gone or case.noticed)


def _sampling_hint(case: Case) -> str:
    """A log names no kernel, but it does show whether sampling had begun."""
    for source, render in case.renders.items():
        if source.kind != "log":
            continue
        if "sampling" in render.first and _came_first(case, source, render.first["sampling"]):
            return "The log shows that sampling had begun, so one may have."
        if "prompt" in render.first or "model" in render.first:
            return "The log shows no sampling until then, which suggests not; but a log can lose its last lines."
    return ""


def _int8_in_record(case: Case, source: Source, render: Render) -> dict[str, str]:
    card = case.cards.get(source) if case.failures else None
    launches = [each.facts["int8"] for each in ([card] if card else source.cards) if "int8" in each.facts]
    if launches:
        launch = launches[0]
        if launch.time is not None and case.gone is not None and launch.time > case.gone:
            if "unobserved" not in render.first and not _began_on_dead_card(case, source):
                return _answer("no", f"No. The first, {launch.text}, was only tried after the loss.")
        else:
            return _answer("yes", f"Yes: {launch.text} first launched {_when(launch.time)}.")
    if _began_on_dead_card(case, source):
        return _answer("unknown", f"{_CANNOT_TELL}: the card was already down when the recorded render began.")
    if "begin" not in render.first or source.blind:
        return _answer("unknown", f"{_CANNOT_TELL}: the record is damaged.")
    node, observed = source.failed_in if case.first_sign_in(source) else source.place
    unobserved = render.first["unobserved"].text if "unobserved" in render.first else None
    if unseen := advice.blind_spot(unobserved, node, observed or not case.failures):
        return _answer("unknown", f"{_CANNOT_TELL}. None of Keel's had launched in this render.", unseen)
    earlier = any("earlier_int8" in each.facts for each in ([card] if card else source.cards))
    return _answer(
        "no",
        "No: Keel saw none launch in this render.",
        "One had run earlier in the same process, before this render." if earlier else "",
        "Keel's own self-test ran during it, in another process." if "self_test" in render.first else "",
    )


def _began_on_dead_card(case: Case, source: Source) -> bool:
    return any(each.source is source and each.late for each in case.failures)


def int8_launched(case: Case) -> dict[str, str]:
    for source, render in case.renders.items():
        if source.kind == "record":
            return _int8_in_record(case, source, render)
    return _answer("unknown", f"{_CANNOT_TELL}; only Keel's record of that render can.", _sampling_hint(case))


def aimdo_order(case: Case) -> dict[str, str]:
    watching = {source: render for source, render in case.renders.items() if source.kind in ("record", "log")}
    for source, render in watching.items():
        line = render.first.get("aimdo")
        if line and (line.time is None or line.time + line.slack >= (render.start or 0)):
            return _place_aimdo(case, source, line)
    if any(not source.start_dropped and not source.blind for source in watching):
        return _answer("absent", "That line does not appear in this run.")
    if any(source.start_dropped for source in watching):
        return _answer("unknown", f"{_CANNOT_TELL}: the record's start was dropped. Add the ComfyUI log.")
    return _answer("unknown", f"{_CANNOT_TELL}: add the ComfyUI log or Keel's record of that render.")


def _place_aimdo(case: Case, source: Source, line: Event) -> dict[str, str]:
    when = _when(line.time)
    if case.kind in ("none", "fatal_error", "driver_timeout"):
        return _answer("no_loss", f"It was logged {when}, and no loss is shown.")
    alive = case.alive[0] if case.alive else None
    if line.time is not None and alive is not None and alive >= line.time + line.slack:
        return _answer("before", f"Before. It was logged {when}, and the card still answered {_when(alive)}.")
    own = [sign for each in case.failures if each.source is source for sign in each.signs]
    follows = any(sign.order < line.order and (sign.kind == "lost" or sign.code == UNKNOWN_ERROR) for sign in own)
    if follows or (line.time is not None and case.gone is not None and line.time >= case.gone):
        return _answer("after", f"After. The card was already gone when it was logged, {when}.")
    if line.time is None:
        return _answer("unknown", f"{_CANNOT_TELL}: the line has no time, and a loss can be noticed late.")
    between = "after the card's last sign of life and before the loss was noticed"
    return _answer("unknown", f"{_CANNOT_TELL}. It was logged {when}, {between}.")


def next_steps(case: Case, card: advice.Facts, int8: str) -> list[str]:
    steps = []
    if case.kind == "fatal_error":
        steps.append(f"Restart ComfyUI, and check the kernels: `{command_line('selftest')}`")
    elif case.failures:
        if case.kind in ("lost", "probably_lost"):
            steps.append("Reboot, if nvidia-smi still does not list the card.")
        steps.append(advice.limit_step(card))
        steps += [advice.soak_step()] * (int8 != "no") + [advice.PAGING_STEP] * (int8 != "yes")
    if int8 == "unknown" and not any(source.kind == "record" for source in case.renders):
        steps.append("Repeat the render with Keel's attention node in the graph, so that it is recorded.")
    return steps
