"""Decides, from pixels alone, whether a picture shows its caption."""

from itertools import permutations, product

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from .scenes import BACKGROUND, COLOURS, SHAPES, SIDE, SIZE, Caption, Thing, mask_of

MIN_OVERLAP = 0.8
SPECK = 12  # a patch of fewer pixels is noise, not an object

_PALETTE = np.array([BACKGROUND, *COLOURS.values()])
_PLACES = list(product(SHAPES, range(SIDE - SIZE + 1), range(SIDE - SIZE + 1)))
_TEMPLATES = np.array([mask_of(Thing("", *place)).ravel() for place in _PLACES])
_AREAS = _TEMPLATES.sum(1)


def find_things(picture: NDArray[np.floating]) -> list[Thing | None]:
    """One entry per patch of colour in a picture (SIDE, SIDE, 3); None if it is malformed."""
    nearest = np.square(picture[:, :, None] - _PALETTE).sum(-1).argmin(-1)
    found: list[Thing | None] = []
    for index, colour in enumerate(COLOURS, 1):
        labels, count = ndimage.label(nearest == index)
        for label in range(1, count + 1):
            patch = labels.ravel() == label
            if patch.sum() >= SPECK:
                shared = _TEMPLATES[:, patch].sum(1)
                overlap = shared / (_AREAS + patch.sum() - shared)
                best = overlap.argmax()
                found.append(Thing(colour, *_PLACES[best]) if overlap[best] > MIN_OVERLAP else None)
    return found


def is_right(picture: NDArray[np.floating], caption: Caption) -> bool:
    """Whether every object, colour and relation is there, and nothing else is."""
    found = find_things(picture)
    things = [thing for thing in found if thing]
    return len(things) == len(found) == len(caption.things) and any(
        tuple((thing.colour, thing.shape) for thing in order) == caption.things
        and (caption.relation is None or order[0].is_placed(caption.relation, order[1]))
        for order in permutations(things)
    )


def judge(picture: NDArray[np.floating], caption: Caption) -> tuple[bool, bool]:
    """Whether it is right, and whether it has a malformed or an extra object."""
    found = find_things(picture)
    return is_right(picture, caption), not all(found) or len(found) > len(caption.things)
