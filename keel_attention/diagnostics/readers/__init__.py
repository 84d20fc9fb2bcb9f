"""Reads people's files. Each line goes to the reader that knows it, so one file may hold several kinds of evidence."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from .comfy_log import ComfyLog
from .crash_dump import CrashDump
from .kernel_log import KernelLog
from .model import Source
from .record import Record
from .sensor_table import SensorTable
from .signs import is_routine
from .smi_snapshot import SmiSnapshot
from .windows_events import WindowsEvents

MAX_BYTES = 64 << 20
_READERS = (Record, SensorTable, SmiSnapshot, WindowsEvents, KernelLog, CrashDump, ComfyLog)
_PROSE = ("log", "kernel", "events", "dump")  # Most of their lines say nothing about the GPU.
_LONGEST_LINE = 1 << 16  # A longer one is read in pieces.
_STRAY_LINES = 10
_BINARY = {
    b"ElfFile": "it is a binary event log; in Event Viewer, save the events as text, CSV or XML",
    b"PAGEDU": "it is a crash dump; give what WinDbg's `!analyze -v` or BlueScreenView says of it",
    b"MDMP": "it is a crash dump; give what WinDbg's `!analyze -v` says of it",
    b"PK\3\4": "it is an archive or a workbook; give the original text files",
}
_BLANK = re.compile(r"[,;\t ]*|```\w*|sep=.")
_ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def lines_of(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        start = file.peek(4096)[:4096]
        if advice := next((advice for magic, advice in _BINARY.items() if start.startswith(magic)), None):
            raise ValueError(advice)
        text = io.TextIOWrapper(file, json.detect_encoding(start), errors="replace")  # PowerShell's > writes UTF-16.
        size, read = path.stat().st_size, 0  # A pipe has no size of its own.
        while line := text.readline(_LONGEST_LINE):
            if max(size, read := read + len(line)) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB; keep only the part round the failure")
            yield line


def _tidy(line: str) -> str:
    """Without what a power cut, a terminal, a forum or a spreadsheet adds."""
    text = line.replace("\0", "").replace("\xa0", " ").strip(" \n\ufeff")
    if "\x1b" in text:
        text = _ANSI.sub("", text)
    if len(line) == _LONGEST_LINE:
        return line.replace("\0", "")
    text = text.lstrip("> \t") if text.startswith((">", "\t")) and "\t" not in text.lstrip("> \t") else text
    if text.startswith('"') and text.count('"') == 2 and text.endswith('"'):
        text = text[1:-1]
    return "" if _BLANK.fullmatch(text) else text + "\n" * line.endswith("\n")


def _read(paths: Sequence[Path]) -> list[Source]:
    name = paths[-1].name
    readers = [reader(name) for reader in _READERS]
    taken = stray = 0
    last_stray = first_stray = stray_end = torn = ""
    for path in paths:
        for number, raw in enumerate(lines_of(path), 1):
            if "\0" in raw:
                torn = f"line {number} holds NUL bytes, as a power cut leaves them"
            if raw == last_stray:  # A log grows large by repeating itself.
                stray += 1
            elif (line := _tidy(raw)) and any(reader.take(line, number) for reader in readers):
                taken, last_stray, stray_end = taken + 1, "", ""
            elif line:
                quoted = f"line {number}: {line.strip()[:200]}"
                stray, last_stray, first_stray = stray + 1, raw, first_stray or quoted
                stray_end = stray_end or ("" if is_routine(line) else quoted)
    if not taken and not stray:
        raise ValueError("it is empty")
    sources = [source for reader in readers for source in reader.finish()]
    if not sources:
        sources = [Source(name, "unknown")]
        sources[0].note(f"nothing in it was recognised{first_stray and ', from '}{first_stray}", blind=True)
    elif len(sources) == 1 and "the table has no rows" in sources[0].notes and not stray:
        raise ValueError("the table has no rows")
    elif stray and not any(source.kind in _PROSE for source in sources):
        blind = stray > max(_STRAY_LINES, taken / 10) or stray >= taken
        sources[0].note(f"{stray:,} line(s) were not understood, the first being {first_stray}", blind)
    elif stray_end:
        sources[-1].note(f"its end was not understood, from {stray_end}")
    if torn:
        sources[0].note(torn)
    return sources


def read(paths: Sequence[Path]) -> list[Source]:
    """Raises OSError or ValueError, naming the file. A record's older half is read with its newer one."""
    sources = []
    for path in dict.fromkeys(paths):
        older = path.with_name(f"{path.stem}.1{path.suffix}")
        if path.name.endswith(".1.jsonl") and path.with_name(path.name.removesuffix(".1.jsonl") + ".jsonl") in paths:
            continue
        try:
            sources += _read([older, path] if path.suffix == ".jsonl" and older in paths else [path])
        except (ValueError, OverflowError) as error:
            raise ValueError(f"cannot read {path}: {error}") from None
    return sources
