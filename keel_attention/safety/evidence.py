"""Reads a flight record, a ComfyUI log or an nvidia-smi table into the entries that the native analysis takes."""

import csv
import json
import re
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

Source = dict[str, Any]
Entry = dict[str, Any]

MAX_BYTES = 64 << 20

_STAMP = re.compile(
    r"(?P<date>(\d{1,4})([-/.])(\d{1,2})\3(\d{1,4}))[ T]+(?P<hour>\d{1,2}):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?P<fraction>[.,]\d+)?)?(?: ?(?P<half>[AP]M))?(?P<zone>Z|[+-]\d\d:?\d\d)?",
    re.IGNORECASE,
)
_ANSI = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# ComfyUI's error report stamps each write, and so several times in a line.
_BEFORE_WRITE = re.compile(r"(?=\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6} - )")
_LOST = re.compile(r"GPU is lost|GPU requires reset|No devices were found|Unable to determine the device handle", re.I)
_NUMBER = re.compile(r"(\d{1,3}(?:[ ,.']\d{3})+(?= *(?:MiB|MHz))|\d+(?:[.,]\d+)?) *(?:W|MiB|MHz|C|%)?")

# For each value, nvidia-smi's names for it, the best first.
_MEASURES = {
    "power_w": ("power.draw.instant", "power.draw", "power.draw.average"),
    "temperature_c": ("temperature.gpu",),
    "clock_mhz": ("clocks.current.graphics", "clocks.current.sm", "clocks.gr", "clocks.sm"),
    "memory_mib": ("memory.used",),
}
_LIMITS = {
    "power_limit_w": ("power.limit", "enforced.power.limit"),
    "power_default_w": ("power.default_limit",),
    "power_min_w": ("power.min_limit",),
    "power_max_w": ("power.max_limit",),
}
_COLUMNS = {"utilization.gpu"}.union(*_MEASURES.values(), *_LIMITS.values())
_BY_UNIT = {" W": "power.draw", " MiB": "memory.used", " MHz": "clocks.gr"}


def _wall_time(stamp: re.Match[str]) -> Entry:
    """Seconds on the wall clock, and how much later the true time may be."""
    year, month, day = (int(stamp[group]) for group in (2, 4, 5))
    if len(stamp[2]) < 4:
        first, second, year = year, month, day + 2000 * (day < 100)
        if stamp[3] != "." and first != second and max(first, second) <= 12:
            raise ValueError(f"'{stamp['date']}' could be day or month first; save dates as year/month/day")
        day, month = (second, first) if second > 12 else (first, second)
    hour = int(stamp["hour"])
    if stamp["half"]:
        hour = hour % 12 + 12 * (stamp["half"].upper() == "PM")
    time = datetime(year, month, day, hour, int(stamp["minute"]), int(stamp["second"] or 0))
    if stamp["zone"]:
        time = time.replace(tzinfo=datetime.strptime(stamp["zone"].upper(), "%z").tzinfo).astimezone()
    fraction = float("0." + stamp["fraction"][1:]) if stamp["fraction"] else 0
    slack = 0 if stamp["fraction"] else 1 if stamp["second"] else 60
    return {
        "time": (time.replace(tzinfo=None) - datetime(1970, 1, 1)) / timedelta(seconds=1) + fraction,
        "slack": slack,
    }


def _read_record(lines: list[str]) -> Source | None:
    entries = []
    for line in lines:
        try:
            entry = json.loads(line, parse_constant=lambda _: None) if line.startswith("{") else {}
        except ValueError:
            continue  # Torn by a power cut.
        if "type" in entry and isinstance(entry.get("time"), (int, float)):
            if entry.get("version", 1) != 1:
                raise ValueError("it was written by another version of Keel; update Keel to read it")
            entries.append(entry)
    return {"kind": "record", "entries": entries} if entries else None


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])]


def _column_name(cell: str) -> str:
    """nvidia-smi's name for the column, without the unit."""
    words = re.findall(r"[a-z]+", re.sub(r"[\[(].*", "", cell).lower())
    return next((name for name in _COLUMNS if re.split(r"[._]", name) == words), "_".join(words))


def _find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """The first row's index, the delimiter and the column names."""
    for index, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            names = [_column_name(cell) for cell in _cells(line, delimiter)]
            if _COLUMNS.intersection(names) and "--query-gpu" not in line:
                return index + 1, delimiter, names
        if re.match(r"\d{4}/\d\d/\d\d [\d:.]+, ", line):  # Saved with noheader: only the units name the columns.
            units = [
                next((name for unit, name in _BY_UNIT.items() if cell.endswith(unit)), "") for cell in _cells(line, ",")
            ]
            return index, ",", ["timestamp", *(name if units.count(name) == 1 else "" for name in units[1:])]
    return None


def _numbers(row: dict[str, str], wanted: dict[str, tuple[str, ...]]) -> Entry:
    values = {}
    for key, names in wanted.items():
        if found := next(filter(None, (_NUMBER.fullmatch(row.get(name, "")) for name in names)), None):
            whole = key.endswith(("_mib", "_mhz"))  # nvidia-smi gives no decimals there, so a mark groups thousands.
            values[key] = float(
                re.sub(r"[ ,.'](?=\d{3})", "", found[1]).replace(",", ".") if whole else found[1].replace(",", ".")
            )
    return values


def _read_table(lines: list[str]) -> Source | None:
    if not (header := _find_header(lines)):
        return None
    start, delimiter, names = header
    entries: list[Entry] = []
    devices: dict[str, Entry] = {}
    for number, line in enumerate(lines[start:], start + 1):
        row = dict(zip(names, _cells(line, delimiter), strict=False))
        values = _numbers(row, _MEASURES)
        silent = values.keys() <= {"memory_mib"} and re.search(r"Unknown Error|ERR!", line)
        if not (values or silent or _LOST.search(line) or _STAMP.fullmatch(row.get("timestamp", ""))):
            continue  # An empty row, a note or the header again.
        entry = {"type": "sample", "state": "lost" if silent or _LOST.search(line) else "ok"} | values
        identity = row.get("index") or row.get("uuid") or row.get("pci_bus_id") or row.get("name", "")
        if entry["state"] == "ok" and identity not in devices:
            index = int(identity) if identity.isdecimal() else len(devices)
            named = {key: row[key] for key in ("name", "uuid") if row.get(key)}
            devices[identity] = {"index": index} | named
        if identity in devices:
            entry["device"] = devices[identity]["index"]
            devices[identity] |= _numbers(row, _LIMITS)
        written = row.get("timestamp") or row.get("time", "")
        try:
            if stamp := _STAMP.fullmatch(written) or (entry["state"] == "lost" and _STAMP.match(line)):
                entry |= _wall_time(stamp)
            elif written and entry["state"] == "ok":
                raise ValueError(
                    f"'{written}' is not a date and time like 2026/08/16 21:04:05.120; use nvidia-smi's own file"
                )
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        entries.append(entry)
    if not entries:
        raise ValueError("the table has no rows")
    _time_failed_polls(entries)
    return {
        "kind": "csv",
        "entries": entries,
        "devices": [each | {"one_of_several": len(devices) > 1} for each in devices.values()],
    }


def _time_failed_polls(entries: list[Entry]) -> None:
    """nvidia-smi's error has no time, but it stands where the next row was due, give or take an interval."""
    last: dict[int | None, Entry] = {}
    due: Entry = {}
    for entry in entries:
        if "time" in entry:
            if (before := last.get(entry.get("device"))) and (step := entry["time"] - before["time"]) > 0:
                due = {"time": entry["time"] + step, "slack": step + entry["slack"]}
            last[entry.get("device")] = entry
        elif entry["state"] == "lost":
            entry |= due


def _read_log(lines: list[str]) -> Source:
    entries, names = [], []
    for number, line in enumerate(lines, 1):
        for piece in filter(None, _BEFORE_WRITE.split(_ANSI.sub("", line))):
            entry = {"type": "log", "text": piece[:2000]}
            if stamp := _STAMP.match(piece.lstrip("[")):
                try:
                    entry |= _wall_time(stamp) | {"text": stamp.string[stamp.end() :].lstrip("] -")[:2000]}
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
        return {"name": path.name} | (_read_record(lines) or _read_table(lines) or _read_log(lines))
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
