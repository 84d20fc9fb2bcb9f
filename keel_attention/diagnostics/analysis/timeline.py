"""The events round the failure, and the whole analysis laid out for a terminal."""

from typing import Any

from ..advice import number_steps
from ..readers.model import EVENTS_AFTER, EVENTS_BEFORE, Event
from ..readers.timestamps import format_time
from ..report_text import shell_note
from .answers import describe_reading
from .case import Case

_ALWAYS_SHOWN = ("begin", "prompt", "int8", "unobserved", "aimdo")
_LABELS = {
    "begin": "start of the",
    "node": "node",
    "attention": "first attention call:",
    "int8": "FIRST INT8 LAUNCH:",
    "unobserved": "attention that Keel did not see:",
    "self_test": "self-test",
    "sampler": "Keel's monitor process",
    "sample": "last sign of life:",
    "lost": "GPU LOST:",
    "lost_unseen": "the record stops; GPU LOST by the next start",
    "dead_sensors": "NO READINGS:",
    "timeout": "TIMEOUT:",
    "reboot": "THE MACHINE WENT DOWN:",
    "process_died": "the record stops; the process ended",
    "sampling": "sampling:",
    "fatal": "FATAL:",
    "doubt": "trouble:",
    "end": "end",
}


def events(case: Case) -> list[dict[str, Any]]:
    """By time. Those without one follow, in their file's order."""
    found: list[tuple[str, Event]] = []
    for source, render in case.renders.items():
        failure = next((each for each in case.failures if each.source is source), None)
        near = failure.context + failure.signs if failure else list(render.recent)[-EVENTS_BEFORE - EVENTS_AFTER :]
        chosen = {*near, *(render.first[kind] for kind in _ALWAYS_SHOWN if kind in render.first)}
        found += [(source.kind, event) for event in sorted(chosen, key=lambda event: event.order)]
    if case.alive and case.alive_source:
        found.insert(0, (case.alive_source.kind, Event("sample", describe_reading(case.alive), case.alive[0])))
    found.sort(key=lambda pair: (pair[1].time is None, pair[1].time or 0))
    return [
        {
            "time": None if event.time is None else format_time(event.time),
            "source": kind,
            "type": event.kind,
            "text": event.text,
        }
        for kind, event in found
    ]


def _file(file: dict[str, Any]) -> str:
    peaks = "".join(f", peak {value:.0f} {'W' if key == 'power_w' else 'C'}" for key, value in file["peaks"].items())
    return f"\n  {file['name']} ({file['kind']}){peaks}" + "".join(f"\n    {note}" for note in file["not_understood"])


def _event(event: dict[str, Any]) -> str:
    label = "" if event["type"] == "end" and event["source"] == "log" else _LABELS.get(event["type"], "")
    what = f"{label} {event['text']}".strip() if event["text"] else label.rstrip(":")
    return f"\n  {event['time'] or 'no time':23}  {event['source']:10}  {what}"


def text(analysis: dict[str, Any]) -> str:
    sections = [
        "Files" + "".join(map(_file, analysis["files"])),
        "Timeline" + "".join(map(_event, analysis["timeline"])) if analysis["timeline"] else "No events were found",
        f"What happened?\n  {analysis['failure']['text']}\n"
        f"Had an INT8 attention kernel run?\n  {analysis['int8_launched']['text']}\n"
        f'Did aimdo\'s "VRAM Allocation failed" come before or after the loss?\n  {analysis["aimdo_order"]["text"]}',
    ]
    if analysis["next_steps"]:
        sections.append("Next steps" + number_steps(analysis["next_steps"], "  "))
    whole = "\n\n".join(sections)
    return whole + shell_note(whole)
