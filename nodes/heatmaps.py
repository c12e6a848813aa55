"""Draws labelled heatmaps over a picture."""

import math

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from ..binding.guidance.scores import Reading

_TILE, _LABEL, _GAP = 256, 40, 6


def contact_sheet(readings: list[Reading], picture: Tensor | None, aspect: float) -> Tensor:
    """A host image (H, W, 3) with a tile per reading. `aspect` is width over height."""
    size = (max(round(_TILE * min(aspect, 1)), 1), max(round(_TILE / max(aspect, 1)), 1))
    under = Image.new("RGB", size, "#404040")
    if picture is not None:
        under = _to_pil(picture[..., :3]).resize(size).convert("RGB")
    dimmed = Image.blend(under, Image.new("RGB", size), 0.55)
    columns = max(math.ceil(math.sqrt(len(readings))), 1)
    across, down = _TILE + _GAP, size[1] + _LABEL + _GAP
    sheet = Image.new(
        "RGB", (columns * across, max(-(-len(readings) // columns), 1) * down), "#202020"
    )
    font = ImageFont.load_default(15)
    if not readings:
        ImageDraw.Draw(sheet).text((_GAP, _GAP), "Nothing to bind.", "white", font)
    for number, reading in enumerate(readings):
        raised = reading.heat - reading.heat.min()
        heat = _to_pil(raised / raised.max().clamp_min(1e-20)).resize(
            size, Image.Resampling.BICUBIC
        )
        glow = Image.blend(under, ImageOps.colorize(heat, "#5500aa", "#ffff80", mid="#ff5522"), 0.7)
        tile = Image.new("RGB", (_TILE, size[1] + _LABEL), "#202020")
        tile.paste(Image.composite(glow, dimmed, heat), (0, _LABEL))
        text = f"{reading.label}\n{reading.score:.2f} {reading.remark}"
        ImageDraw.Draw(tile).text((2, 2), text, "white", font, spacing=2)
        sheet.paste(tile, (number % columns * across + _GAP // 2, number // columns * down))
    return torch.from_numpy(np.array(sheet)) / 255


def _to_pil(values: Tensor) -> Image.Image:
    return Image.fromarray((values.nan_to_num().clamp(0, 1) * 255).byte().cpu().numpy())
