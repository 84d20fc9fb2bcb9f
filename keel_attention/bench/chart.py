"""Draws a benchmark's results as SVG: speed for each shape above, error for each family of inputs below."""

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
}
_WIDTH, _MARGIN, _BARS, _PANEL = 1100, 20, 200, 300


def _text(x: float, y: float, text: str, attributes: str = "", turn: int = 0) -> str:
    return f'<text transform="translate({x:.1f} {y:.1f}) rotate({turn})" {attributes}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, backend: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{_COLOURS[backend]}"/>'


def _panel(top: int, title: str, bars: list[tuple[str, str, float]], backends: list[str]) -> Iterator[str]:
    """`bars` holds (group, backend, value). Every bar carries its value, so there is no axis."""
    yield _text(_MARGIN, top, title, 'font-weight="bold" font-size="14"')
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
    size = f'viewBox="0 0 {_WIDTH} {70 + 2 * _PANEL}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
