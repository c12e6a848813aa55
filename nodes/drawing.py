"""What the heatmaps and the loss plot share: colours, lettering, and the host's image form."""

import unicodedata
from contextlib import suppress
from functools import cache

import numpy as np
import torch
from PIL import Image, ImageFont
from torch import Tensor

PAPER, INK, FAINT = "#202020", "#eeeeee", "#aaaaaa"
# Pillow's own font has only ASCII. Windows, macOS and Linux each have one of these.
_FONTS = ("msyh.ttc", "Arial Unicode.ttf", "NotoSansCJK-Regular.ttc", "DejaVuSans.ttf", "arial.ttf")

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


@cache
def font(size: int) -> Font:
    for name in _FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def wrapped(text: str, face: Font, width: int) -> list[str]:
    """Lines no wider than `width`. A letter that the font lacks loses its accent, or becomes ?."""
    lines, missing = [""], bytes(face.getmask("\U0010fffd"))
    for sign in unicodedata.normalize("NFC", " ".join(text.split())):
        forms = (sign, unicodedata.normalize("NFKD", sign)[0])
        lines[-1] += next((f for f in forms if f == " " or bytes(face.getmask(f)) != missing), "?")
        if face.getlength(lines[-1]) > width:
            full, _, rest = lines[-1].rpartition(" ")
            lines[-1:] = [full, rest] if full else [rest[:-1], rest[-1]]
    return lines


def to_host(image: Image.Image) -> Tensor:
    """(H, W, 3), from 0 to 1."""
    return torch.from_numpy(np.array(image)) / 255
