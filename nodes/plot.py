"""Draws the loss plot."""

import math
from itertools import cycle

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..binding.guidance.terms import TERMS

_WIDTH, _PANEL, _MARGIN = 512, 112, 28
_COLOURS = ("#56b4e9", "#e69f00", "#5fd0a8", "#e58fc4")
_INK = "#dddddd"


def plot_losses(losses: list[tuple[int, dict[str, float]]]) -> Tensor:
    """A host IMAGE with one panel per loss, each on its own scale. A point is one update."""
    image = Image.new("RGB", (_WIDTH, _PANEL * len(TERMS) + _MARGIN), "#202020")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default()
    footer = f"steps {losses[0][0] + 1} to {losses[-1][0] + 1}" if losses else "No step was guided."
    draw.text((_MARGIN, image.height - _MARGIN + 8), footer, _INK, font)
    for panel, (term, colour) in enumerate(zip(TERMS, cycle(_COLOURS))):
        name = term.name
        top, bottom = panel * _PANEL + _MARGIN, (panel + 1) * _PANEL - 4
        draw.rectangle((_MARGIN - 4, top - 4, _WIDTH - _MARGIN + 4, bottom + 4), outline="#555555")
        column = (row.get(name, math.nan) for _, row in losses)
        values = {i: value for i, value in enumerate(column) if math.isfinite(value)}
        if not any(values.values()):
            draw.text((_MARGIN, top - 18), f"{name}: none", _INK, font)
            continue
        first, last = values[min(values)], values[max(values)]
        draw.text((_MARGIN, top - 18), f"{name}: {first:.3g} to {last:.3g}", colour, font)
        low, high = min(values.values()), max(values.values())
        across, down = (
            (_WIDTH - 2 * _MARGIN) / max(len(losses) - 1, 1),
            (bottom - top) / (high - low or 1),
        )
        points = [
            (_MARGIN + i * across, top + (high - value) * down) for i, value in values.items()
        ]
        draw.line(points, colour, 2)
        for x, y in points:
            draw.ellipse((x - 2, y - 2, x + 2, y + 2), colour)
    return torch.from_numpy(np.array(image))[None] / 255
