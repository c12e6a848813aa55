"""The proving ground's world: up to three coloured shapes on grey, and their captions."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

SIDE = 32
SIZE = 12
BACKGROUND = (0.0, 0.0, 0.0)
COLOURS = {
    "red": (1.0, -1.0, -1.0),
    "green": (-1.0, 1.0, -1.0),
    "blue": (-1.0, -1.0, 1.0),
    "yellow": (1.0, 1.0, -1.0),
    "purple": (0.5, -1.0, 1.0),
    "white": (1.0, 1.0, 1.0),
}
# Each relation's direction (down, right) from the second object to the first.
RELATIONS = {"left of": (0, -1), "right of": (0, 1), "above": (-1, 0), "below": (1, 0)}

_y, _x = np.mgrid[:SIZE, :SIZE] - (SIZE - 1) / 2
SHAPES = {
    "square": np.ones((SIZE, SIZE), bool),
    "ring": (np.hypot(_x, _y) > 3) & (np.hypot(_x, _y) < 6.2),
    "cross": (abs(_x) < 2) | (abs(_y) < 2),
    "triangle": abs(_x) <= (_y + 6.5) / 2,
}
SETS = ("two", "three", "relation")
WORDS = ["a", "and", "of", "left", "right", "above", "below", *COLOURS, *SHAPES]

_THING = rf"an? ({'|'.join(COLOURS)}) ({'|'.join(SHAPES)})"
_CAPTION = rf"{_THING}(?:(?: and {_THING}){{0,2}}| (?P<relation>{'|'.join(RELATIONS)}) {_THING})"


@dataclass(frozen=True)
class Thing:
    colour: str
    shape: str
    top: int
    left: int

    def is_placed(self, relation: str, other: "Thing") -> bool:
        """Whether this lies in the relation's direction from `other`, within 45 degrees."""
        down, right = RELATIONS[relation]
        dy, dx = self.top - other.top, self.left - other.left
        return dy * down + dx * right >= max(abs(dy), abs(dx))


@dataclass(frozen=True)
class Caption:
    things: tuple[tuple[str, str], ...]  # colour, shape
    relation: str | None = None

    def __str__(self) -> str:
        joint = f" {self.relation or 'and'} "
        return joint.join(f"a {colour} {shape}" for colour, shape in self.things)

    @classmethod
    def parse(cls, text: str) -> "Caption":
        match = re.fullmatch(_CAPTION, text := tidied(text))
        if not match:
            raise ValueError(
                f'The proving-ground models cannot draw "{text}". They know prompts such as '
                '"a red ring and a blue cross" (up to three objects) and "a red ring left of a '
                f'blue cross". Colours: {", ".join(COLOURS)}. Shapes: {", ".join(SHAPES)}. '
                f"Relations: {', '.join(RELATIONS)}."
            )
        return cls(tuple(re.findall(_THING, text)), match["relation"])


def tidied(text: str) -> str:
    return " ".join(text.lower().rstrip(". ").split())


def random_caption(rng: random.Random, count: int) -> Caption:
    """`count` objects that share no colour and no shape."""
    colours, shapes = rng.sample(list(COLOURS), count), rng.sample(list(SHAPES), count)
    return Caption(tuple(zip(colours, shapes, strict=True)))


def captions(kind: str, count: int, tuning: bool) -> list[Caption]:
    """Each possible prompt belongs either to tuning or to the report."""
    rng, found = random.Random(f"{kind} {tuning}"), list[Caption]()
    while len(found) < count:
        things = random_caption(rng, 3 if kind == "three" else 2).things
        caption = Caption(things, rng.choice(list(RELATIONS)) if kind == "relation" else None)
        if (random.Random(str(caption)).random() < 0.5) == tuning:
            found.append(caption)
    return found


def random_scene(rng: random.Random, kinds: Sequence[tuple[str, str]], gap: int = 0) -> list[Thing]:
    """Objects on a four-pixel grid, at least `gap` pixels apart."""
    places = range(0, SIDE - SIZE + 1, 4)
    while True:
        scene = [Thing(*kind, rng.choice(places), rng.choice(places)) for kind in kinds]
        steps = (max(abs(a.top - b.top), abs(a.left - b.left)) for a, b in combinations(scene, 2))
        if all(step >= SIZE + gap for step in steps):
            return scene


def mask_of(thing: Thing) -> NDArray[np.bool_]:
    """The pixels (SIDE, SIDE) that an object covers."""
    mask = np.zeros((SIDE, SIDE), bool)
    mask[thing.top : thing.top + SIZE, thing.left : thing.left + SIZE] = SHAPES[thing.shape]
    return mask


def draw(scene: list[Thing]) -> NDArray[np.float32]:
    """The picture (SIDE, SIDE, 3), from -1 to 1."""
    picture = np.full((SIDE, SIDE, 3), BACKGROUND, np.float32)
    for thing in scene:
        picture[mask_of(thing)] = COLOURS[thing.colour]
    return picture
