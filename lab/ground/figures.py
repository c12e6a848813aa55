"""Decides, from pixels alone, whether a picture shows its characters."""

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

_MIN_VISIBLE = 0.3  # of each part, behind another figure

_NAMES = [*BACKGROUNDS, *COLOURS, *FURS]
_PALETTE = np.array([*BACKGROUNDS.values(), *COLOURS.values(), *FURS.values()])
_PLACES = list(product(range(SIDE - HEIGHT + 1), range(SIDE - WIDTH + 1)))
_SPRITES = np.array([sprite_at(*place).ravel() for place in _PLACES])
_PARTS = np.stack([letter == _SPRITES for letter in "fhc"], 1).astype(np.float32)
_FITTING = np.array([[name in kind for name in _NAMES] for kind in (FURS, COLOURS, COLOURS)])


def find_figures(picture: NDArray[np.floating]) -> tuple[list[Figure | None], str | None]:
    """The figures from front to back, then None if anything else is drawn; and the background."""
    nearest = np.square(picture[:, :, None] - _PALETTE).sum(-1).argmin(-1).ravel()
    unexplained = np.eye(len(_NAMES), dtype=np.float32)[nearest]
    found: list[Figure | None] = []
    while True:
        counts = _PARTS @ unexplained  # place, part, colour
        shown, agreeing = counts.sum(2), (counts * _FITTING).max(2)
        fits = ((agreeing > MIN_OVERLAP * shown) & (shown > _MIN_VISIBLE * _PARTS[0].sum(1))).all(1)
        if not fits.any():
            break
        best = np.where(fits, (2 * agreeing - shown).sum(1), -np.inf).argmax()
        who = Character(*(str(_NAMES[i]) for i in (counts[best] * _FITTING).argmax(1)))
        found.append(Figure(who, *_PLACES[best]))
        unexplained[_SPRITES[best] != "."] = 0
    rest = unexplained.sum(0)
    background = rest[: len(BACKGROUNDS)].argmax()
    return found + [None] * int(rest.sum() - rest[background] >= SPECK), _NAMES[background]


def judge(picture: NDArray[np.floating], caption: Caption) -> tuple[bool, bool]:
    """Whether it shows the caption and nothing else, and whether it is malformed."""
    found, background = find_figures(picture)
    figures = [figure for figure in found if figure]
    malformed = len(figures) < len(found) or len(figures) > len(caption.characters)
    wanted = [replace(who, place=None) for who in caption.characters]
    return not malformed and background == caption.background and any(
        [figure.who for figure in order] == wanted and is_arranged(caption, list(order))
        for order in permutations(figures)
    ), malformed
