"""Reads past incidents and records from the state folder. It needs no native module."""

import json
import re
from pathlib import Path
from typing import Any

from ..safety.state import home, refresh
from . import advice
from .advice import Facts
from .privacy import printable, redact
from .readers import lines_of
from .readers.model import MEASURES
from .readers.record import VERSION, Entry, describe, parse_entry, reading

_ID = re.compile(r"\d{8}-\d{9}-[0-9a-f]{8}")


def status() -> Facts:
    """The supervisor's status, just refreshed. Without the native module, only "incidents" and "problems"."""
    if watch := refresh():
        return dict(printable(json.loads(watch.status())))
    incidents = []
    problems: list[str] = []
    for path in _listing("incidents", ".json", problems):
        try:
            incident = json.loads(path.read_bytes())
            if incident.pop("version") != VERSION:
                raise ValueError
            incidents.append(incident)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            problems.append(f"{path} is damaged, unreadable or from a newer Keel.")
    for path in _listing("markers", ".json", problems):
        problems.append(f"The work {path.stem} is running or was cut short. Only the native module can tell which.")
    return dict(printable({"incidents": incidents, "problems": problems}))


def _listing(folder: str, suffix: str, problems: list[str]) -> list[Path]:
    try:
        return sorted(path for path in (home() / folder).iterdir() if path.suffix == suffix and _ID.match(path.name))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        problems.append(f"Keel cannot read {home() / folder}: {error.strerror}.")
        return []


def last_incident(incidents: list[Facts]) -> Facts | None:
    """The newest that holds safe mode, else the newest loss, error or crash, else the newest closed console."""
    ranked = sorted(incidents, key=lambda incident: (incident.get("safe_mode") is True, advice.is_serious(incident)))
    return ranked[-1] if ranked else None


def record_files(record_id: object) -> list[Path]:
    """The older half first."""
    names = (f"{record_id}.1.jsonl", f"{record_id}.jsonl") if _ID.fullmatch(str(record_id)) else ()
    return [path for name in names if (path := home() / "records" / name).is_file()]


def last_record(problems: list[str]) -> tuple[str | None, list[Entry]]:
    """The id and the entries of the last render that did something, else of the last. A damaged one has no entries."""
    newest: tuple[str | None, list[Entry]] = None, []
    for path in reversed([path for path in _listing("records", ".jsonl", problems) if _ID.fullmatch(path.stem)]):
        try:
            entries = [
                entry for half in record_files(path.stem) for line in lines_of(half) if (entry := parse_entry(line))
            ]
        except (OSError, ValueError):
            entries = []
        if not entries:
            problems.append(f"The last render's record, {path}, is damaged, unreadable or from a newer Keel.")
        if not any(map(_is_uneventful_end, entries)):
            return path.stem, entries
        newest = newest if newest[0] else (path.stem, entries)
    return newest


def _is_uneventful_end(entry: Entry) -> bool:
    """A prompt that ComfyUI served from its cache leaves a record with nothing in it."""
    usage = advice.part(entry, "usage")
    return entry["type"] == "end" and not (entry.get("text") or usage.get("calls") or usage.get("unobserved"))


def flight() -> dict[str, list[dict[str, Any]]]:
    """The last render's samples and events, for a plot. Times are seconds from its start."""
    entries = last_record([])[1]
    samples, events, lost = [], [], False
    for entry in entries:
        seconds = entry["time"] - entries[0]["time"]
        if entry["type"] == "sample":
            samples.append(
                {"seconds": seconds, "device": entry.get("device")} | dict.fromkeys(MEASURES) | reading(entry)
            )
            if entry.get("state") == "lost" and not lost:
                lost = True
                events.append({"seconds": seconds, "type": "lost", "text": "the card no longer answers"})
        elif entry["type"] != "begin" and (event := describe(entry)):
            events.append({"seconds": seconds, "type": event.kind, "text": event.text[:200]})
    return {"samples": samples, "events": redact(events)}
