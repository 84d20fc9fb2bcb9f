"""Draws a flight record, with Pillow, the only drawing library that every ComfyUI has."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT = 1200, 900
_LEFT, _RIGHT, _TOP = 80, WIDTH - 30, 56
_PANEL_HEIGHT, _PANEL_PITCH = 112, 148
_PANELS = {
    "power_w": "Power (W)",
    "temperature_c": "Temperature (°C)",
    "clock_mhz": "Clock (MHz)",
    "memory_mib": "Memory used (MiB)",
}
_BOTTOM = _TOP + (len(_PANELS) - 1) * _PANEL_PITCH + _PANEL_HEIGHT
_LIST_TOP, _LIST_PITCH, _LIST_ROWS, _LIST_COLUMNS = _BOTTOM + 50, 22, 10, 2
_LABEL_PITCH = 22
_INSET = 8  # Keeps the first and the last event off the frame.
INK, FAINT, GRID = "#202428", "#707880", "#e2e5e8"
DEVICE_COLOURS = ("#1f6fd0", "#0f9d76", "#8a56c9", "#a07800")
# From the most telling kind down. When there are too many events to list, the later kinds give way.
EVENT_COLOURS = {
    **dict.fromkeys(("lost", "lost_unseen", "fatal", "reboot"), "#d01c1c"),
    "aimdo": "#e07b00",
    "int8": "#b0308f",
    "attention": "#3a7d44",
}

Record = dict[str, Any]


def round_step(span: float, count: int) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that covers the span in `count` steps."""
    least = max(span, 1) / count
    decade = 10.0 ** math.floor(math.log10(least))
    return next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= least)


def _listed_events(events: list[Record]) -> list[Record]:
    kinds = [*EVENT_COLOURS, "end", "node"]
    in_order = sorted(events, key=lambda event: event["seconds"])
    ranks = [[*kinds, event["type"]].index(event["type"]) for event in in_order]
    kept = sorted(range(len(in_order)), key=lambda index: (ranks[index], -index))[: _LIST_ROWS * _LIST_COLUMNS]
    return [in_order[index] for index in sorted(kept)]


@dataclass
class _Sheet:
    draw: ImageDraw.ImageDraw
    start: float
    end: float

    def x(self, seconds: float) -> float:
        return _LEFT + _INSET + (_RIGHT - _LEFT - 2 * _INSET) * (seconds - self.start) / (self.end - self.start)

    def time_axis(self) -> None:
        step = round_step(self.end - self.start, 10)
        for tick in range(math.ceil(self.start / step), math.floor(self.end / step) + 1):
            self.draw.text((self.x(tick * step), _BOTTOM + 8), f"{tick * step:g} s", FAINT, anchor="mt")

    def panel(self, top: int, key: str, samples: list[Record]) -> None:
        bottom = top + _PANEL_HEIGHT
        self.draw.text((_LEFT, top - 6), _PANELS[key], INK, anchor="lb", stroke_width=4, stroke_fill="white")
        self.draw.rectangle((_LEFT, top, _RIGHT, bottom), outline=GRID)
        known = [sample[key] for sample in samples if sample[key] is not None]
        if not known:
            self.draw.text((WIDTH / 2, top + _PANEL_HEIGHT / 2), "unknown", FAINT, anchor="mm")
            return
        step = round_step(max(known), 4)
        ticks = math.floor(max(known) / step) + 1
        for tick in range(ticks + 1):
            y = bottom - _PANEL_HEIGHT * tick / ticks
            self.draw.line((_LEFT, y, _RIGHT, y), GRID)
            self.draw.text((_LEFT - 8, y), f"{tick * step:,g}", FAINT, anchor="rm")
        scale = _PANEL_HEIGHT / (ticks * step)
        for (device, unknown), run in groupby(samples, lambda sample: (sample["device"], sample[key] is None)):
            if not unknown:
                points = [(self.x(sample["seconds"]), bottom - scale * sample[key]) for sample in run]
                self.draw.line([*points, points[-1]], DEVICE_COLOURS[device % len(DEVICE_COLOURS)], width=2)

    def device_key(self, devices: list[int]) -> None:
        for place, device in enumerate(reversed(devices)):
            colour = DEVICE_COLOURS[device % len(DEVICE_COLOURS)]
            self.draw.text((_RIGHT - 70 * place, HEIGHT - 6), f"GPU {device}", colour, anchor="rb")

    def events(self, events: list[Record]) -> None:
        free_from = 0.0
        column_width = (_RIGHT - _LEFT) / _LIST_COLUMNS
        for index, event in enumerate(events):
            colour, x = EVENT_COLOURS.get(event["type"], FAINT), self.x(event["seconds"])
            label_x = min(max(x, free_from), WIDTH - _LABEL_PITCH * (len(events) - index))
            free_from = label_x + _LABEL_PITCH
            self.draw.text((label_x, 4), str(index + 1), colour, anchor="mt")
            self.draw.line([(label_x, 20), (x, 30), (x, _BOTTOM)], colour, width=2)
            column, row = divmod(index, _LIST_ROWS)
            what = " ".join(f"{event['type'].replace('_', ' ')}: {event['text']}".split()).removesuffix(":")
            line = f"{index + 1}.  {event['seconds']:.2f} s  {what}"[:120]
            while self.draw.textlength(line) > column_width - 16:
                line = line[:-4] + "..."
            self.draw.text((_LEFT + column * column_width, _LIST_TOP + row * _LIST_PITCH), line, colour)


def draw_flight(flight: dict[str, list[Record]]) -> Image.Image:
    """Power, temperature, clock and memory against time, with numbered events. Unknown values leave a gap."""
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(15)
    samples = sorted(flight["samples"], key=lambda sample: (sample["device"], sample["seconds"]))
    times = [entry["seconds"] for entry in (*samples, *flight["events"])]
    if not times:
        draw.text((WIDTH / 2, HEIGHT / 2), "No render has been recorded yet.", INK, anchor="mm", font_size=32)
        return image
    sheet = _Sheet(draw, min(times), max(*times, min(times) + 1))
    sheet.events(_listed_events(flight["events"]))
    for index, key in enumerate(_PANELS):
        sheet.panel(_TOP + index * _PANEL_PITCH, key, samples)
    sheet.time_axis()
    sheet.device_key(sorted({sample["device"] for sample in samples}))
    return image
