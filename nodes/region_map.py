"""Draws the regions that a run used."""

import base64
import io

import torch
from PIL import Image, ImageColor

from ..binding.methods.regions import Shared

# One per subject. They stay apart for colour-blind eyes too (Okabe and Ito).
COLOURS = ("#e69f00", "#56b4e9", "#009e73", "#f0e442", "#cc79a7", "#d55e00", "#0072b2", "#dddddd")
NOBODY = "#404040"
_SHOWN = 8


def legend(fact: Shared) -> list[tuple[str, str]]:
    return [(subject.name, colour) for subject, colour in zip(fact.subjects, COLOURS, strict=False)]


def region_maps(fact: Shared) -> list[str]:
    """A small PNG, as a data address, for each of the batch's first pictures."""
    colours = [*COLOURS][: len(fact.subjects)] + [NOBODY] * fact.shares.shape[1]
    palette = torch.tensor([ImageColor.getrgb(c) for c in colours[: fact.shares.shape[1]]])
    found = []
    for shares in fact.shares[:_SHOWN]:
        file = io.BytesIO()
        Image.fromarray((shares.movedim(0, -1) @ palette.float()).byte().numpy()).save(file, "PNG")
        found.append(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")
    return found
