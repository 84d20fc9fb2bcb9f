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
from .smi_snapshot import SmiSnapshot
from .windows_events import WindowsEvents

MAX_BYTES = 64 << 20
_READERS = (Record, SensorTable, SmiSnapshot, WindowsEvents, KernelLog, CrashDump, ComfyLog)
_PROSE = ("log", "kernel", "events", "dump")  # Most of their lines say nothing about the GPU.
_LONGEST_LINE = 1 << 16  # A longer one is read in pieces.
_STRAY_LINES = 10  # A title, a prompt and a note or two hide no failure.
_BINARY = {
    b"ElfFile": "it is a binary event log; in Event Viewer, save the events as text, CSV or XML",
    b"PAGEDU": "it is a crash dump; give what WinDbg's `!analyze -v` or BlueScreenView says of it",
    b"MDMP": "it is a crash dump; give what WinDbg's `!analyze -v` says of it",
    b"PK\3\4": "it is an archive or a workbook; give the original text files",
}
_ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_APPENDED_UTF8 = re.compile(rb"[ -~]{24}")


def lines_of(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        start = file.peek(4096)[:4096]
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB; keep only the part round the failure")
        if advice := next((advice for magic, advice in _BINARY.items() if start.startswith(magic)), None):
            raise ValueError(advice)
        encoding = json.detect_encoding(start)  # PowerShell's > writes UTF-16.
        if start.decode(encoding, errors="replace").count("\ufffd") > max(len(start) / 4, 1) and b"20" not in start:
            raise ValueError("it is not text")
        text = io.TextIOWrapper(file, encoding, errors="replace")
        size = 0
        while line := text.readline(_LONGEST_LINE):
            if (size := size + len(line)) > MAX_BYTES:  # A pipe has no size of its own.
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB; keep only the part round the failure")
            if encoding == "utf-16" and not line.isascii() and _APPENDED_UTF8.search(raw := line.encode("utf-16-le")):
                yield from io.StringIO(raw.decode(errors="replace"), newline=None)
            else:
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
    return text + "\n" if line.endswith("\n") and text.strip(",;\t ") else text if text.strip(",;\t ") else ""


def _read(paths: Sequence[Path]) -> list[Source]:
    name = paths[-1].name
    readers = [reader(name) for reader in _READERS]
    takers = [reader.take for reader in readers]
    taken = stray = first_stray = 0
    last_stray = None
    for path in paths:
        for number, raw in enumerate(lines_of(path), 1):
            if raw == last_stray:  # A log grows large by repeating itself.
                stray += 1
                continue
            last_stray = None
            if not (line := _tidy(raw)):
                continue
            for take in takers:
                if take(line, number):
                    taken += 1
                    break
            else:
                stray, first_stray, last_stray = stray + 1, first_stray or number, raw
    if not taken and not stray:
        raise ValueError("it is empty")
    sources = [source for reader in readers for source in reader.finish()]
    if not sources:
        sources = [Source(name, "unknown")]
        sources[0].note("nothing in it was recognised", blind=True)
    elif len(sources) == 1 and "the table has no rows" in sources[0].notes and not stray:
        raise ValueError("the table has no rows")
    elif stray and not any(source.kind in _PROSE for source in sources):
        blind = stray > max(_STRAY_LINES, taken / 10) or stray >= taken
        sources[0].note(f"{stray:,} line(s) were not understood, the first being line {first_stray}", blind)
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
