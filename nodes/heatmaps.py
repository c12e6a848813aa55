"""Draws labelled heatmaps over a picture."""

import math

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from ..binding.guidance.scores import Reading
from .drawing import FAINT, INK, PAPER, font, to_host, wrapped
from .wording.inspection import CAVEAT, verdict

_TILE, _GAP, _SIZE, _LINE, _BAR = 256, 8, 16, 21, 120
_LOW, _HIGH = "looks here least", "most"


def contact_sheets(rows: list[list[Reading]], pictures: Tensor | None, aspect: float) -> Tensor:
    """A host IMAGE with a sheet per row and a tile per reading. `aspect` is width over height."""
    size = (max(round(_TILE * min(aspect, 1)), 1), max(round(_TILE / max(aspect, 1)), 1))
    labels = [[*map(_label, row)] for row in rows]
    above = _LINE * max((len(lines) for row in labels for lines in row), default=0)
    count = len(rows[0])
    columns = max(math.ceil(math.sqrt(count)), 2)
    across, down = _TILE + _GAP, above + size[1] + _GAP
    legend = _legend(columns * across, CAVEAT if count else "There is nothing to bind.")
    sheets = []
    for number, row in enumerate(rows):
        sheet = Image.new(
            "RGB", (legend.width + _GAP, legend.height + -(-count // columns) * down), PAPER
        )
        sheet.paste(legend, (_GAP, 0))
        under = Image.new("RGB", size, "#404040")
        if pictures is not None:
            under = _to_pil(pictures[number, ..., :3]).resize(size).convert("RGB")
        for at, (reading, lines) in enumerate(zip(row, labels[number], strict=True)):
            x, y = _GAP + at % columns * across, legend.height + at // columns * down + above
            for i, (line, colour) in enumerate(lines, -len(lines)):
                ImageDraw.Draw(sheet).text((x, y + i * _LINE), line, colour, font(_SIZE))
            sheet.paste(_glowing(under, reading.heat), (x, y))
        sheets.append(to_host(sheet))
    return torch.stack(sheets)


def _label(reading: Reading) -> list[tuple[str, str]]:
    texts = ((reading.label, INK), (verdict(reading), FAINT))
    return [(line, c) for text, c in texts if text for line in wrapped(text, font(_SIZE), _TILE)]


def _legend(width: int, text: str) -> Image.Image:
    face = font(_SIZE)
    lines = wrapped(text, face, width - _GAP)
    legend = Image.new("RGB", (width, (len(lines) + 1) * _LINE + 3 * _GAP), PAPER)
    draw, left = ImageDraw.Draw(legend), round(face.getlength(_LOW)) + _GAP
    draw.text((0, _GAP), _LOW, INK, face)
    ramp = _glowing(Image.new("RGB", (_BAR, _SIZE), "#404040"), torch.arange(_BAR)[None].float())
    legend.paste(ramp, (left, _GAP + 2))
    draw.text((left + _BAR + _GAP, _GAP), _HIGH, INK, face)
    for i, line in enumerate(lines, 1):
        draw.text((0, _GAP + i * _LINE + 2), line, FAINT, face)
    return legend


def _glowing(under: Image.Image, heat: Tensor) -> Image.Image:
    raised = heat - heat.min()
    mask = _to_pil(raised / raised.max().clamp_min(1e-20)).resize(
        under.size, Image.Resampling.BICUBIC
    )
    glow = Image.blend(under, ImageOps.colorize(mask, "#5500aa", "#ffff80", mid="#ff5522"), 0.7)
    return Image.composite(glow, Image.blend(under, Image.new("RGB", under.size), 0.55), mask)


def _to_pil(values: Tensor) -> Image.Image:
    return Image.fromarray((values.nan_to_num().clamp(0, 1) * 255).byte().cpu().numpy())
