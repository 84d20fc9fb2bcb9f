"""Draws a comparison: time against distance, and one predicted frame for each setting with a map of its difference."""

import math
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from ..ui.plot import DEVICE_COLOURS, FAINT, GRID, INK, WIDTH, round_step
from .results import EXACT, Row, percent

_LEFT, _RIGHT, _TOP, _BOTTOM = 80, WIDTH - 200, 50, 330
_FRAMES_TOP, _MARGIN, _GAP, _TALLEST = 420, 20, 8, 360
_COLOURS = (INK, *DEVICE_COLOURS, "#d01c1c", "#e060b0", FAINT)


class Frames(NamedTuple):
    caption: str
    latents: dict[str, Tensor]  # By setting, [channels, height, width].


def _chart(draw: ImageDraw.ImageDraw, rows: list[Row], colours: dict[str, str]) -> None:
    points = {
        row.setting: (row.sampling_seconds, 100 * row.distance.video if row.distance else 0)
        for row in rows
        if not math.isnan(row.sampling_seconds)
    }
    most = [max(values) for values in zip(*points.values(), strict=True)]
    steps = [round_step(most[0], 8), round_step(10 * most[1], 5) / 10]
    ticks = [math.floor(1.05 * largest / step) + 1 for largest, step in zip(most, steps, strict=True)]
    across, up = (_RIGHT - _LEFT) / ticks[0], (_BOTTOM - _TOP) / ticks[1]
    for tick in range(ticks[0] + 1):
        draw.line((x := _LEFT + tick * across, _TOP, x, _BOTTOM), GRID)
        draw.text((x, _BOTTOM + 10), f"{tick * steps[0]:,g} s", FAINT, anchor="mt")
    for tick in range(ticks[1] + 1):
        draw.line((_LEFT, y := _BOTTOM - tick * up, _RIGHT, y), GRID)
        draw.text((_LEFT - 10, y), f"{tick * steps[1]:g}%", FAINT, anchor="rm")
    draw.text((_MARGIN, 12), "Distance of the video from exact attention's, against sampling time", INK)
    for place, (setting, (seconds, distance)) in enumerate(points.items()):
        key = (_RIGHT + 30, _TOP + 10 + 34 * place)
        for x, y in ((_LEFT + across * seconds / steps[0], _BOTTOM - up * distance / steps[1]), key):
            draw.ellipse((x - 9, y - 9, x + 9, y + 9), colours[setting], "white")
        draw.text((key[0] + 18, key[1]), setting, colours[setting], anchor="lm")


def _preview(latent: Tensor, latent_format: Any) -> Image.Image | None:
    """ComfyUI's own linear preview, which needs no model."""
    if latent_format.latent_rgb_factors is None:
        return None
    from latent_preview import Latent2RGBPreviewer

    previewer = Latent2RGBPreviewer(
        latent_format.latent_rgb_factors,
        latent_format.latent_rgb_factors_bias,
        latent_format.latent_rgb_factors_reshape,
    )
    preview: Image.Image = previewer.decode_latent_to_preview(latent[None])
    return preview


def _heat(shares: Tensor) -> Image.Image:
    grey = Image.fromarray(shares.clamp(0, 1).mul(255).to(torch.uint8).numpy())
    return ImageOps.colorize(grey, "black", "white", "#e0501c")


def draw_comparison(rows: list[Row], frames: Frames, latent_format: Any) -> Image.Image:
    exact = frames.latents[EXACT]
    pitch = (WIDTH - 2 * _MARGIN + _GAP) // len(frames.latents)
    scale = min((pitch - _GAP) / exact.shape[2], _TALLEST / exact.shape[1])
    size = (math.ceil(scale * exact.shape[2]), math.ceil(scale * exact.shape[1]))
    maps_top = _FRAMES_TOP + 30 + size[1] + _GAP
    image = Image.new("RGB", (WIDTH, maps_top + size[1] + 44), "white")
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(20)
    colours = dict(zip(frames.latents, _COLOURS, strict=False))
    _chart(draw, rows, colours)

    typical = exact.square().sum(0).mean().sqrt().clamp(min=1e-30)
    maps = {setting: (latent - exact).norm(dim=0) / typical for setting, latent in frames.latents.items()}
    white = max(1e-4, *(float(each.max()) for each in maps.values()))
    draw.text((_MARGIN, _FRAMES_TOP - 34), frames.caption, INK)
    for column, (setting, latent) in enumerate(frames.latents.items()):
        x = _MARGIN + column * pitch
        draw.text((x, _FRAMES_TOP), setting, colours[setting])
        if preview := _preview(latent, latent_format):
            image.paste(preview.resize(size), (x, _FRAMES_TOP + 30))
        image.paste(_heat(maps[setting] / white).resize(size, Image.Resampling.NEAREST), (x, maps_top))
    key = f"Where it differs from exact attention's. Black is not at all, and white is {percent(white)}."
    draw.text((_MARGIN, maps_top + size[1] + 10), key, INK)
    return image
