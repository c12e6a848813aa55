"""The proving ground's second world: up to three animals, each in a hat and a coat."""

import random
import re
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from .scenes import BACKGROUND, COLOURS, SIDE, tidied

FURS = {
    "cat": (1.0, 0.1, -0.7),
    "dog": (0.0, -0.45, -0.85),
    "pig": (1.0, 0.2, 0.5),
    "bird": (-0.3, 0.7, 1.0),
}
# Faces that no model knows. A LoRA gives each to the noun "cat".
FACES = {"mint": (0.1, 1.0, 0.0), "lilac": (0.1, -0.1, 1.0)}
BACKGROUNDS = {None: BACKGROUND, "black": (-1.0, -1.0, -1.0), "teal": (-1.0, -0.1, -0.1)}
VERBS = ("riding", "hugging")
SETS = ("different", "same", "places", "three", "overlap", "scene")
WORDS = [
    *"a and , wearing hat coat on the left right background black teal".split(),
    *(*VERBS, *FURS, *COLOURS),
]

# h is hat, f face, e eye and c coat.
_SPRITE = np.array(
    [
        list(row)
        for row in """
        ..hhhh.. ..hhhh.. hhhhhhhh hhhhhhhh
        ffffffff ffeffeff ffffffff .ffffff.
        .cccccc. cccccccc cccccccc cccccccc
        cccccccc .cccccc. .cccccc. .cc..cc.
        """.split()
    ]
)
HEIGHT, WIDTH = _SPRITE.shape
_CELL = 4
# The second figure's offset (down, right) from the first.
_OFFSETS = {
    "riding": [(16, 0), (12, -4), (12, 4)],
    "hugging": [(down, right) for down in (-8, -4, 4, 8) for right in (-4, 4)],
}

_COLOUR = f"({'|'.join(COLOURS)})"
_ONE = (
    rf"an? ({'|'.join(FURS)})(?: on the (left|right))? "
    rf"wearing an? {_COLOUR} hat and an? {_COLOUR} coat"
)
_CAPTION = (
    rf"{_ONE}(?:(?:(?:,|,? and) {_ONE}){{0,2}}|,? (?P<verb>{'|'.join(VERBS)}) {_ONE})"
    r"(?:,? on a (?P<background>black|teal) background)?"
)


@dataclass(frozen=True)
class Character:
    noun: str
    hat: str
    coat: str
    place: str | None = None

    def __str__(self) -> str:
        place = f" on the {self.place}" if self.place else ""
        return f"a {self.noun}{place} wearing a {self.hat} hat and a {self.coat} coat"


@dataclass(frozen=True)
class Figure:
    """A character where it is drawn."""

    who: Character
    top: int
    left: int


@dataclass(frozen=True)
class Caption:
    characters: tuple[Character, ...]
    verb: str | None = None
    background: str | None = None

    def __str__(self) -> str:
        *firsts, last = map(str, self.characters)
        joint = f" {self.verb} " if self.verb else ", and "
        text = f"{', '.join(firsts)}{joint}{last}" if firsts else last
        return text + (f", on a {self.background} background" if self.background else "")

    @classmethod
    def parse(cls, text: str) -> "Caption":
        match = re.fullmatch(_CAPTION, text := tidied(text))
        if not match:
            raise ValueError(
                f'The character models cannot draw "{text}". They know prompts such as "a cat '
                "wearing a red hat and a blue coat, and a dog wearing a green hat and a white "
                f'coat" (up to three). Animals: {", ".join(FURS)}. Colours: {", ".join(COLOURS)}.'
            )
        found = re.findall(_ONE, text)
        characters = tuple(Character(n, hat, coat, at or None) for n, at, hat, coat in found)
        return cls(characters, match["verb"], match["background"])

    @property
    def is_reported(self) -> bool:
        """Half of all prompts are kept for the report: no model trains or is tuned on them."""
        return len(self.characters) > 1 and random.Random(str(self)).random() < 0.5


def random_caption(rng: random.Random, kind: str) -> Caption:
    """A prompt of one of SETS, or with "one" character. No two garments share a colour."""
    count = {"one": 1, "three": 3}.get(kind, 2)
    nouns, colours = rng.sample(list(FURS), count), rng.sample(list(COLOURS), 2 * count)
    if kind == "same" or (kind == "places" and rng.random() < 0.5):
        nouns = nouns[:1] * count
    places: list[str | None] = [None] * count
    if kind == "places":
        places = [*rng.sample(["left", "right"], 2)]
    characters = tuple(map(Character, nouns, colours[:count], colours[count:], places))
    verb = rng.choice(VERBS) if kind == "overlap" else None
    return Caption(characters, verb, rng.choice(["black", "teal"]) if kind == "scene" else None)


def captions(kind: str, count: int, tuning: bool) -> list[Caption]:
    rng, found = random.Random(f"{kind} {tuning}"), list[Caption]()
    while len(found) < count:
        if (caption := random_caption(rng, kind)).is_reported != tuning:
            found.append(caption)
    return found


def is_arranged(caption: Caption, figures: list[Figure]) -> bool:
    """Whether figures, in the caption's order, stand as its places and its verb say."""
    if len(figures) != 2:
        return True
    first, second = figures
    down, right = second.top - first.top, second.left - first.left
    if caption.verb:
        return abs(right) < WIDTH and (down > 10 if caption.verb == "riding" else abs(down) < 10)
    place = caption.characters[0].place
    return place is None or (right > 0) == (place == "left")


def random_scene(rng: random.Random, caption: Caption, shuffled: bool) -> list[Figure]:
    """The caption's characters on a four-pixel grid. `shuffled` deals their garments out anew."""
    who = list(caption.characters)
    if shuffled:
        hats, coats = rng.sample(who, len(who)), rng.sample(who, len(who))
        who = [
            replace(one, hat=a.hat, coat=b.coat) for one, a, b in zip(who, hats, coats, strict=True)
        ]
    tops, lefts = range(0, SIDE - HEIGHT + 1, _CELL), range(0, SIDE - WIDTH + 1, _CELL)
    while True:
        scene = [Figure(one, rng.choice(tops), rng.choice(lefts)) for one in who]
        if caption.verb:
            down, right = rng.choice(_OFFSETS[caption.verb])
            scene[1] = Figure(who[1], scene[0].top + down, scene[0].left + right)
            if scene[1].top in tops and scene[1].left in lefts:
                return scene
        elif is_arranged(caption, scene) and all(
            abs(a.left - b.left) >= WIDTH for a, b in combinations(scene, 2)
        ):
            return scene


def sprite_at(top: int, left: int) -> NDArray[np.str_]:
    """The sprite's letters over the whole picture (SIDE, SIDE)."""
    letters = np.full((SIDE, SIDE), ".")
    letters[top : top + HEIGHT, left : left + WIDTH] = _SPRITE
    return letters


def visible(scene: list[Figure]) -> list[NDArray[np.str_]]:
    """What shows of each figure's sprite. The higher of two figures is in front."""
    sprites = [sprite_at(figure.top, figure.left) for figure in scene]
    covered = np.zeros((SIDE, SIDE), bool)
    for index in sorted(range(len(scene)), key=lambda i: scene[i].top):
        sprites[index][covered] = "."
        covered |= sprites[index] != "."
    return sprites


def draw(scene: list[Figure], background: str | None = None) -> NDArray[np.float32]:
    """The picture (SIDE, SIDE, 3), from -1 to 1."""
    picture = np.full((SIDE, SIDE, 3), BACKGROUNDS[background], np.float32)
    for figure, letters in zip(scene, visible(scene), strict=True):
        picture[letters == "h"] = COLOURS[figure.who.hat]
        picture[letters == "f"] = (FURS | FACES)[figure.who.noun]
        picture[letters == "e"] = -1
        picture[letters == "c"] = COLOURS[figure.who.coat]
    return picture
