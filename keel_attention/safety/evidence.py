"""Reads a flight record, a ComfyUI log or an nvidia-smi table into the entries that the native analysis takes."""

import json
import math
import re
from pathlib import Path
from typing import Any

from .smi_table import read_table
from .timestamps import STAMP, wall_time

Source = dict[str, Any]

MAX_BYTES = 64 << 20

_ANSI = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# ComfyUI's error report stamps each write, and so several times in a line.
_BEFORE_WRITE = re.compile(r"(?=\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6} - )")


def _number(text: str) -> float | None:
    """A number that no double holds is unknown, like one that the card did not report."""
    if not math.isfinite(value := float(text)):
        return None
    return int(text) if text.lstrip("-").isdecimal() else value


def _read_record(lines: list[str]) -> Source | None:
    decoder = json.JSONDecoder(parse_int=_number, parse_float=_number, parse_constant=_number)
    entries = []
    for line in lines:
        try:
            entry = decoder.decode(line) if line.startswith("{") else {}
        except (ValueError, RecursionError):
            continue  # Torn by a power cut.
        if "type" in entry and isinstance(entry.get("time"), (int, float)):
            if entry.get("version", 1) != 1:
                raise ValueError("it was written by another version of Keel; update Keel to read it")
            entries.append(entry)
    return {"kind": "record", "entries": entries} if entries else None


def _read_log(lines: list[str]) -> Source:
    entries, names = [], []
    for number, line in enumerate(lines, 1):
        for piece in filter(None, _BEFORE_WRITE.split(_ANSI.sub("", line))):
            entry: dict[str, Any] = {"type": "log", "text": piece[:2000]}
            if stamp := STAMP.match(piece.lstrip("[")):
                try:
                    entry |= wall_time(stamp) | {"text": stamp.string[stamp.end() :].lstrip("] -")[:2000]}
                except ValueError as error:
                    raise ValueError(f"line {number}: {error}") from None
            entries.append(entry)
            names += re.findall(r"Device: cuda:\d+ (.+?) :", entry["text"])
    return {"kind": "log", "entries": entries, "devices": [{"name": name} for name in names[:1]]}


def read(path: Path) -> Source:
    """Tells the three kinds apart by content. Raises OSError or ValueError, naming the file."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB; keep only the part round the failure")
        # PowerShell's > writes UTF-16, and a power cut leaves zeros at the end.
        text = data.decode(json.detect_encoding(data), errors="replace").replace("\0", "").replace("\xa0", " ")
        if not text.strip():
            raise ValueError("it is empty")
        if text.count("\ufffd") > len(text) / 4:
            raise ValueError("it is not text; give a Keel record, a ComfyUI log or an nvidia-smi CSV")
        lines = [line.strip(" \ufeff") for line in text.splitlines()]
        return {"name": path.name} | (_read_record(lines) or read_table(lines) or _read_log(lines))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
