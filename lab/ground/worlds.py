"""What the demo and the benchmark need of any world."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import characters, figures, judge, scenes
from .models import RECIPES

Caption = scenes.Caption | characters.Caption


def world_of(model: str) -> Any:
    """The module with its SETS, `captions` and Caption."""
    return RECIPES[model].world


def verdict(picture: NDArray[np.floating], caption: Caption) -> tuple[bool, bool]:
    """Whether a picture (SIDE, SIDE, 3) from -1 to 1 is right, and whether it is malformed."""
    if isinstance(caption, scenes.Caption):
        return judge.judge(picture, caption)
    return figures.judge(picture, caption)
