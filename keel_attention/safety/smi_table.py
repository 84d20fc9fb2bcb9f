"""Reads the output of `nvidia-smi --query-gpu` into the samples that a flight record would hold."""

import csv
import re
from typing import Any

from .timestamps import STAMP, wall_time

Entry = dict[str, Any]

_LOST = re.compile(r"GPU is lost|GPU requires reset|No devices were found|Unable to determine the device handle", re.I)
_NUMBER = re.compile(r"(\d{1,3}(?:[ ,.']\d{3}){1,2}(?= *(?:MiB|MHz))|\d{1,9}(?:[.,]\d+)?) *(?:W|MiB|MHz|C|%)?")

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
            digits = found[1]
            if key.endswith(("_mib", "_mhz")):  # nvidia-smi gives no decimals there, so a mark groups thousands.
                digits = re.sub(r"[ ,.'](?=\d{3})", "", digits)
            values[key] = float(digits.replace(",", "."))
    return values


def read_table(lines: list[str]) -> dict[str, Any] | None:
    """None if the lines are no such table."""
    if not (header := _find_header(lines)):
        return None
    start, delimiter, names = header
    entries: list[Entry] = []
    devices: dict[str, Entry] = {}
    for number, line in enumerate(lines[start:], start + 1):
        row = dict(zip(names, _cells(line, delimiter), strict=False))
        values = _numbers(row, _MEASURES)
        silent = values.keys() <= {"memory_mib"} and re.search(r"Unknown Error|ERR!", line)
        if not (values or silent or _LOST.search(line) or STAMP.fullmatch(row.get("timestamp", ""))):
            continue  # An empty row, a note or the header again.
        entry = {"type": "sample", "state": "lost" if silent or _LOST.search(line) else "ok"} | values
        identity = row.get("index") or row.get("uuid") or row.get("pci_bus_id") or row.get("name", "")
        if entry["state"] == "ok" and identity not in devices:
            index = int(identity) if re.fullmatch(r"\d{1,9}", identity) else len(devices)
            named = {key: row[key] for key in ("name", "uuid") if row.get(key)}
            devices[identity] = {"index": index} | named
        if identity in devices:
            entry["device"] = devices[identity]["index"]
            devices[identity] |= _numbers(row, _LIMITS)
        written = row.get("timestamp") or row.get("time", "")
        try:
            if stamp := STAMP.fullmatch(written) or (entry["state"] == "lost" and STAMP.match(line)):
                entry |= wall_time(stamp)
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
