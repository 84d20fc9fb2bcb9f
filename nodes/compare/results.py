"""Sums a comparison's measurements up, as a table and a verdict."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from .distance import Distance

EXACT, DENSE = "Exact", "Dense INT8"
_LITTLE = 0.1  # Of dense INT8's sampling time.
_LEGEND = (
    "Video, Audio and Worst frame are the prediction's distance from exact attention's, in one step. Dense INT8's is "
    "the yardstick. Sampling is the time that the whole run would take"
)


class Measurement(NamedTuple):
    """One evaluation of the model. A step may have several."""

    setting: str
    step: int
    seconds: float
    density: float | None  # None if no call was sparse.
    distance: Distance | None
    remarks: list[str]


class Schedule(NamedTuple):
    """How many of a run's steps the attention node would run in each way."""

    exact: int
    dense: int
    sparse: int


class Row(NamedTuple):
    setting: str
    step_seconds: float
    sampling_seconds: float  # NaN if a setting that the first steps take was not timed.
    density: float | None
    distance: Distance | None
    remarks: list[str]


def _root_mean_square(values: Iterable[float]) -> float:
    return math.sqrt(statistics.fmean(value**2 for value in values))


def _pooled(distances: list[Distance]) -> Distance | None:
    if not distances:
        return None
    worst, audio = max(distances, key=lambda each: each.worst), [d.audio for d in distances if d.audio is not None]
    video = _root_mean_square(each.video for each in distances)
    return worst._replace(video=video, audio=_root_mean_square(audio) if audio else None)


def rows_of(measurements: list[Measurement], schedule: Schedule) -> list[Row]:
    rows, seconds = [], {}
    for setting in dict.fromkeys(each.setting for each in measurements):  # Exact first, then dense.
        its = [each for each in measurements if each.setting == setting]
        seconds[setting] = sum(each.seconds for each in its) / len({each.step for each in its})
        ways = [EXACT] * 3 if setting == EXACT else [EXACT, DENSE, setting]
        total = sum(count * seconds.get(way, math.nan) for count, way in zip(schedule, ways, strict=True) if count)
        densities = [each.density for each in its if each.density is not None]
        density = statistics.fmean(densities) if densities else None
        distance = _pooled([each.distance for each in its if each.distance])
        rows.append(Row(setting, seconds[setting], total, density, distance, its[-1].remarks))
    return rows


def _seconds(seconds: float) -> str:
    if math.isnan(seconds):
        return "-"
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:#.3g} s"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.{2 if share < 0.01 else 1}%}"


def _cells(row: Row) -> list[str]:
    cells = [row.setting, _seconds(row.step_seconds), _seconds(row.sampling_seconds), f"{row.density or 1:.0%}"]
    if row.distance is None:
        return [*cells, "-", "-", "-"]
    video, audio, worst, frame = row.distance
    return [*cells, percent(video), percent(audio), f"{percent(worst)} (#{frame + 1})"]


def _table(rows: list[Row]) -> str:
    lines = [["Setting", "Step", "Sampling", "Density", "Video", "Audio", "Worst frame"], *map(_cells, rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)


def _verdict(row: Row, dense: Row) -> str:
    if row.density is None:
        return f"{row.setting} saves nothing: no call ran sparse."
    saved = 1 - row.sampling_seconds / dense.sampling_seconds
    if math.isnan(saved):
        return ""
    change = f"{abs(saved):.0%} {'less' if saved >= 0 else 'more'} time than dense INT8"
    if row.distance and dense.distance and dense.distance.video:
        change += f", at {row.distance.video / dense.distance.video:.1f} times its distance"
    if saved < _LITTLE:
        return f"{row.setting} saves {'little' if saved > 0 else 'nothing'} on this clip: {change}."
    return f"{row.setting} takes {change}."


def paragraphs(rows: list[Row], schedule: Schedule, step_cache: bool) -> list[str]:
    dense = next((row for row in rows if row.setting == DENSE), None)
    verdicts = [_verdict(row, dense) for row in rows if dense and row.setting not in (EXACT, DENSE)]
    remarks = [f"{row.setting}: {remark}" for row in rows for remark in row.remarks]
    first = " and ".join(f"{count} {way}" for way, count in zip(("exact", "dense"), schedule, strict=False) if count)
    legend = _LEGEND + f", with {first} first step(s)" * bool(first) + ", if the step cache skipped none" * step_cache
    return list(filter(None, [_table(rows), "\n".join(filter(None, verdicts)), "\n".join(remarks), f"{legend}."]))
