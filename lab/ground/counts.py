"""The proving ground's third world: up to four equal shapes, and perhaps one other."""

import random
import re
from dataclasses import dataclass

from . import scenes
from .scenes import COLOURS, SHAPES

SETS = ("count", "count_and_one")
NUMBERS = ("a", "two", "three", "four")
PLURALS = {shape: shape + ("es" if shape == "cross" else "s") for shape in SHAPES}
WORDS = ["and", *NUMBERS, *COLOURS, *SHAPES, *PLURALS.values()]

_THING = rf"({'|'.join(NUMBERS)}) ({'|'.join(COLOURS)}) ({'|'.join(SHAPES)})(?:e?s)?"


@dataclass(frozen=True)
class Caption(scenes.Caption):
    def __str__(self) -> str:
        numbers = {thing: self.things.count(thing) for thing in self.things}
        return " and ".join(
            f"{NUMBERS[number - 1]} {colour} {PLURALS[shape] if number > 1 else shape}"
            for (colour, shape), number in numbers.items()
        )

    @classmethod
    def parse(cls, text: str) -> "Caption":
        if not re.fullmatch(rf"{_THING}(?: and {_THING})?", text := scenes.tidied(text)):
            raise ValueError(
                f'The counting models cannot draw "{text}". They know prompts such as "three red '
                'rings" and "two red rings and a blue cross", with up to four objects.'
            )
        found = re.findall(_THING, text)
        return cls(tuple((c, s) for n, c, s in found for _ in range(NUMBERS.index(n) + 1)))


def random_caption(rng: random.Random, count: int, others: int) -> Caption:
    first, *rest = scenes.random_caption(rng, 1 + others).things
    return Caption((*[first] * count, *rest))


def captions(kind: str, count: int, tuning: bool) -> list[Caption]:
    """The numbers take turns. Each possible prompt belongs either to tuning or to the report."""
    rng, others, found = random.Random(f"{kind} {tuning}"), SETS.index(kind), list[Caption]()
    while len(found) < count:
        caption = random_caption(rng, 2 + len(found) % (3 - others), others)
        if (random.Random(str(caption)).random() < 0.5) == tuning:
            found.append(caption)
    return found
