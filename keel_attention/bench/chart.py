"""Draws a benchmark's results as SVG: speed for each shape above, error for each family of inputs below.

For sparse attention it draws time against error.
"""

import math
from collections.abc import Iterator
from html import escape

from .suite import Row

_COLOURS = {
    "keel auto": "#56b4e9",
    "keel hopper": "#003f7f",
    "keel portable": "#0072b2",
    "keel precise": "#009e73",
    "pytorch": "#bbbbbb",
    "cuDNN": "#777777",
    "comfy-kitchen": "#e69f00",
    "SageAttention": "#cc79a7",
    "Spark, order given": "#e69f00",
}
_HEADING = 'font-weight="bold" font-size="14"'
_WIDTH, _MARGIN, _BARS, _PANEL = 1100, 20, 200, 300


def _text(x: float, y: float, text: str, attributes: str = "", turn: int = 0) -> str:
    return f'<text transform="translate({x:.1f} {y:.1f}) rotate({turn})" {attributes}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, backend: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{_COLOURS[backend]}"/>'


def _panel(top: int, title: str, bars: list[tuple[str, str, float]], backends: list[str]) -> Iterator[str]:
    """`bars` holds (group, backend, value). Every bar carries its value, so there is no axis."""
    yield _text(_MARGIN, top, title, _HEADING)
    groups = list(dict.fromkeys(group for group, _, _ in bars))
    span = (_WIDTH - 2 * _MARGIN) / max(len(groups), 1)
    width, floor = min(span / (len(backends) + 1), 40), top + 45 + _BARS
    tallest = max((value for _, _, value in bars), default=0) or 1
    for index, group in enumerate(groups):
        yield _text(_MARGIN + index * span + width * len(backends) / 2, floor + 16, group, 'text-anchor="middle"')
    for group, backend, value in bars:
        x, height = _MARGIN + groups.index(group) * span + backends.index(backend) * width, _BARS * value / tallest
        yield _box(x, floor - height, width - 1, height, backend)
        label = f"{value:.0f}" if value >= 100 else f"{value:.2g}"
        yield _text(x + width / 2 + 3, floor - height - 3, label, 'font-size="10"', turn=-90)


def draw(title: str, speed: list[Row], accuracy: list[Row]) -> str:
    speeds = [(row["shape"], row["backend"], row["tops"]) for row in speed if "tops" in row]
    errors = [(row["family"], row["backend"], 100 * row["error"]) for row in accuracy if row.get("error", -1) >= 0]
    backends = [name for name in _COLOURS if any(backend == name for _, backend, _ in speeds + errors)]
    parts = ['<rect width="100%" height="100%" fill="white"/>', _text(_MARGIN, 28, title, 'font-size="17"')]
    for index, name in enumerate(backends):
        parts.append(_box(_MARGIN + index * 130, 42, 12, 12, name))
        parts.append(_text(_MARGIN + index * 130 + 17, 53, name))
    parts += _panel(85, "Speed of a whole call, TOPS (higher is better)", speeds, backends)
    parts += _panel(85 + _PANEL, "Error against float64, % (lower is better)", errors, backends)
    return _document(parts, 70 + 2 * _PANEL)


def draw_curves(title: str, rows: list[Row]) -> str:
    """Each setting is a point, and a line joins those of a backend that no other of its own beats in both."""
    points = sorted((row for row in rows if row.get("error", -1) >= 0), key=lambda row: row["error"])
    left, right, top, floor = 70, _WIDTH - 3 * _MARGIN, 100, 480
    widest = math.ceil(20 * max((row["error"] for row in points), default=0) + 0.01)  # In steps of 5%.
    times = [math.log2(row["ms"]) for row in points] or [0]
    lowest, highest = math.floor(min(times)), math.floor(max(times)) + 1

    def x(error: float) -> float:
        return left + (right - left) * 20 * error / widest

    def y(ms: float) -> float:
        return floor - (floor - top) * (math.log2(ms) - lowest) / (highest - lowest)

    parts = ['<rect width="100%" height="100%" fill="white"/>', _text(_MARGIN, 28, title, 'font-size="17"')]
    parts.append(_text(_MARGIN, 85, "Time of a whole call against its error (lower left is better)", _HEADING))
    for ms in (2.0**power for power in range(lowest, highest + 1)):
        parts.append(f'<path d="M{left} {y(ms):.1f}H{right}" stroke="#dddddd"/>')
        parts.append(_text(left - 8, y(ms) + 4, f"{ms:g} ms", 'text-anchor="end"'))
    parts += [_text(x(step / 20), floor + 18, f"{5 * step}%", 'text-anchor="middle"') for step in range(widest + 1)]
    for index, backend in enumerate(dict.fromkeys(row["backend"] for row in rows)):
        parts += [_box(_MARGIN + index * 130, 42, 12, 12, backend), _text(_MARGIN + index * 130 + 17, 53, backend)]
        line, fastest = [], math.inf
        for row in (row for row in points if row["backend"] == backend):
            parts.append(_box(x(row["error"]) - 3, y(row["ms"]) - 3, 6, 6, backend))
            label = row["setting"].removeprefix("tolerance ")
            parts.append(_text(x(row["error"]) + 5, y(row["ms"]) - 5, label, 'font-size="10"'))
            if row["ms"] < fastest:
                line.append(f"{x(row['error']):.1f},{y(row['ms']):.1f}")
                fastest = row["ms"]
        parts.append(f'<polyline points="{" ".join(line)}" fill="none" stroke="{_COLOURS[backend]}"/>')
    return _document(parts, floor + 35)


def _document(parts: list[str], height: int) -> str:
    size = f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
