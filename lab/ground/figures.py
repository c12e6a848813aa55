"""Decides, from pixels alone, whether a picture shows its characters."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import permutations, product

import numpy as np
from numpy.typing import NDArray

from .characters import (
    BACKGROUNDS,
    FURS,
    HEIGHT,
    WIDTH,
    Caption,
    Character,
    Figure,
    is_arranged,
    sprite_at,
)
from .judge import MIN_OVERLAP, SPECK
from .scenes import COLOURS, SIDE

Furs = Mapping[str, tuple[float, float, float]]

_MIN_VISIBLE = 0.3  # of each part, behind another figure

_PLACES = list(product(range(SIDE - HEIGHT + 1), range(SIDE - WIDTH + 1)))
_SPRITES = np.array([sprite_at(*place).ravel() for place in _PLACES])
_PARTS = np.stack([letter == _SPRITES for letter in "fhc"], 1).astype(np.float32)


def find_figures(
    picture: NDArray[np.floating], furs: Furs = FURS
) -> tuple[list[Figure | None], str | None]:
    """The figures from front to back, then None if anything else is drawn; and the background."""
    names = [*BACKGROUNDS, *COLOURS, *furs]
    palette = np.array([*BACKGROUNDS.values(), *COLOURS.values(), *furs.values()])
    fitting = np.array([[name in kind for name in names] for kind in (furs, COLOURS, COLOURS)])
    nearest = np.square(picture[:, :, None] - palette).sum(-1).argmin(-1).ravel()
    unexplained = np.eye(len(names), dtype=np.float32)[nearest]
    found: list[Figure | None] = []
    while True:
        counts = _PARTS @ unexplained  # place, part, colour
        shown, agreeing = counts.sum(2), (counts * fitting).max(2)
        fits = ((agreeing > MIN_OVERLAP * shown) & (shown > _MIN_VISIBLE * _PARTS[0].sum(1))).all(1)
        if not fits.any():
            break
        best = np.where(fits, (2 * agreeing - shown).sum(1), -np.inf).argmax()
        who = Character(*(str(names[i]) for i in (counts[best] * fitting).argmax(1)))
        found.append(Figure(who, *_PLACES[best]))
        unexplained[_SPRITES[best] != "."] = 0
    rest = unexplained.sum(0)
    background = rest[: len(BACKGROUNDS)].argmax()
    return found + [None] * int(rest.sum() - rest[background] >= SPECK), names[background]


def judge(picture: NDArray[np.floating], caption: Caption, furs: Furs = FURS) -> tuple[bool, bool]:
    """Whether it shows the caption and nothing else, and whether it is malformed."""
    found, background = find_figures(picture, furs)
    figures = [figure for figure in found if figure]
    malformed = len(figures) < len(found) or len(figures) > len(caption.characters)
    wanted = [replace(who, place=None) for who in caption.characters]
    return not malformed and background == caption.background and any(
        [figure.who for figure in order] == wanted and is_arranged(caption, list(order))
        for order in permutations(figures)
    ), malformed
