"""The words that say where in the picture a subject stands, and how many of it there are."""

import re
from collections.abc import Sequence

from ..spec.model import Place
from ..spec.words import WordIndex

SIDES: dict[str, Place] = {
    "left": "left", "right": "right", "top": "top", "bottom": "bottom", "center": "center",
    "centre": "center", "middle": "center",
}  # fmt: skip
_NUMBERS = "one two three four five six seven eight nine ten eleven twelve".split()
_OF_A_THING = re.compile(r"(?:side )?of (?!(?:the|this) (?:picture|image|frame|photo|scene))")


def places_in(index: WordIndex) -> dict[tuple[int, int], Place]:
    """Each "on the left" and the like, by its range of words. "On the left of a dog" is none."""
    keys = index.keys
    return {
        (at - 2, at + 1): SIDES[word]
        for at, word in enumerate(keys)
        if word in SIDES
        and at > 1
        and keys[at - 2] in ("on", "at", "in", "to")
        and keys[at - 1] == "the"
        and not _OF_A_THING.match(" ".join(keys[at + 1 : at + 5]))
    }


def count_of(words: Sequence[str]) -> int:
    """The number that a noun phrase starts with."""
    first = next((word for word in words if word != "the"), "")
    if first in _NUMBERS:
        return _NUMBERS.index(first) + 1
    return int(first) if re.fullmatch("[2-9]", first) else 1
