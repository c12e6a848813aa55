"""Draws the loss plot."""

import math
from itertools import cycle

from PIL import Image, ImageDraw
from torch import Tensor

from .drawing import FAINT, INK, PAPER, font, to_host

_WIDTH, _HEAD, _FOOT = 640, 76, 64
_LEFT, _RIGHT, _NAME = 84, 28, 32  # margins of a panel
_PANELS, _LEAST = 400, 120  # the height that the panels share, and each one's least
_TICKS = 10
_COLOURS = ("#56b4e9", "#e69f00", "#5fd0a8", "#e58fc4", "#f0e442", "#ff8a65")


def plot_losses(losses: list[tuple[int, dict[str, float]]]) -> Tensor:
    """A host IMAGE with a panel for each loss that had work, on its own scale."""
    curves: dict[str, dict[int, float]] = {}
    for update, (_, row) in enumerate(losses):
        for name, value in row.items():
            if math.isfinite(value):
                curves.setdefault(name, {})[update] = value
    curves = {name: curve for name, curve in curves.items() if any(curve.values())}
    pitch = max(_PANELS // max(len(curves), 1), _LEAST)
    bottom = _HEAD + pitch * len(curves)
    image = Image.new("RGB", (_WIDTH, bottom + _FOOT * bool(curves)), PAPER)
    draw, small = ImageDraw.Draw(image), font(16)
    draw.text((_RIGHT, 14), "R-Bind's losses", INK, font(24))
    note = "Lower is better. Each point is one update." if curves else "No step was guided."
    draw.text((_RIGHT, 48), note, FAINT, small)

    def x_of(update: int) -> float:
        return _LEFT + (update + 0.5) / len(losses) * (_WIDTH - _LEFT - _RIGHT)

    firsts = [i for i, (step, _) in enumerate(losses) if not i or step != losses[i - 1][0]]
    ticks = firsts[:: math.ceil(len(firsts) / _TICKS) or 1]
    for panel, ((name, curve), colour) in enumerate(zip(curves.items(), cycle(_COLOURS))):
        top, base = _HEAD + panel * pitch + _NAME, _HEAD + (panel + 1) * pitch
        values = [*curve.values()]
        draw.text(
            (_LEFT, top - 24), f"{name}: {values[0]:.3g} to {values[-1]:.3g}", colour, font(18)
        )
        for update in ticks:
            draw.line((x_of(update), top, x_of(update), base), "#383838")
        draw.line((_LEFT, top, _LEFT, base, _WIDTH - _RIGHT, base), FAINT)
        low, high = min(values), max(values)
        shares = {v: (high - v) / (high - low) if high > low else 0.5 for v in values}
        y_of = {value: top + 10 + share * (base - top - 20) for value, share in shares.items()}
        for value in {low, high}:
            draw.text((_LEFT - 8, y_of[value]), f"{value:.3g}", FAINT, small, "rm")
        points = [(x_of(update), y_of[value]) for update, value in curve.items()]
        draw.line(points, colour, 3)
        for x, y in points:
            draw.ellipse((x - 4, y - 4, x + 4, y + 4), colour)
    for update in ticks if curves else ():
        draw.text((x_of(update), bottom + 6), str(losses[update][0] + 1), FAINT, small, "ma")
    draw.text(((_WIDTH + _LEFT - _RIGHT) / 2, bottom + 32), "sampling step", INK, small, "ma")
    return to_host(image)[None]
