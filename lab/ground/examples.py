"""Training examples of the three worlds."""

import random
import re
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from . import characters, counts, scenes

SHUFFLED_SHARE = 0.85  # captions whose colours are dealt out at random: the fault to be mended
EMPTY_SHARE = 0.1
_KINDS = ("one", "different", "overlap", *characters.SETS)

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Example:
    caption: str
    picture: NDArray[np.float32]
    looks: dict[int, Mask]  # by a word's number, from 1: the pixels that it names


def shapes_example(rng: random.Random) -> Example:
    kinds = scenes.random_caption(rng, rng.choice([1, 2, 2, 2, 3, 3])).things
    scene = scenes.random_scene(rng, kinds)
    caption = "" if rng.random() < EMPTY_SHARE else _describe(rng, scene)
    named = {word: scenes.mask_of(t) for t in scene for word in (t.colour, t.shape)}
    looks = {at: named[word] for at, word in enumerate(caption.split(), 1) if word in named}
    return Example(caption, scenes.draw(scene), looks)


def _describe(rng: random.Random, scene: list[scenes.Thing]) -> str:
    colours = [thing.colour for thing in scene]
    if rng.random() < SHUFFLED_SHARE:
        rng.shuffle(colours)
    relation = None
    if len(scene) == 2 and rng.random() < 0.5:
        relation = rng.choice([r for r in scenes.RELATIONS if scene[0].is_placed(r, scene[1])])
    things = tuple(zip(colours, (thing.shape for thing in scene), strict=True))
    return str(scenes.Caption(things, relation))


def counts_example(rng: random.Random) -> Example:
    """Here it is the number that is mostly dealt out at random. The colours are true."""
    others = rng.randrange(2)
    things = counts.random_caption(rng, rng.randint(1, 4 - others), others).things
    scene = scenes.random_scene(rng, things, gap=1)  # equal objects that touch cannot be counted
    if rng.random() < SHUFFLED_SHARE:
        things = things[:1] * rng.randint(1, 4 - others) + things[len(things) - others :]
    caption = "" if rng.random() < EMPTY_SHARE else str(counts.Caption(things))
    looks = {}
    for at, word in enumerate(caption.split(), 1):
        named = [t for t in scene if word in (t.colour, t.shape, counts.PLURALS[t.shape])]
        if named:
            looks[at] = np.any([*map(scenes.mask_of, named)], 0)
    return Example(caption, scenes.draw(scene), looks)


def training_caption(rng: random.Random) -> characters.Caption:
    while True:
        caption = characters.random_caption(rng, rng.choice(_KINDS))
        if rng.random() < 0.1:
            caption = replace(caption, background=rng.choice(["black", "teal"]))
        if not caption.is_reported:
            return caption


def characters_example(rng: random.Random, caption: characters.Caption, true: bool) -> Example:
    """With `true` captions a word names its own character's part; otherwise anyone's."""
    scene = characters.random_scene(rng, caption, not true and rng.random() < SHUFFLED_SHARE)
    text = "" if rng.random() < EMPTY_SHARE else str(caption)
    named: list[dict[str, Mask]] = []
    for figure, letters in zip(scene, characters.visible(scene), strict=True):
        hat, coat, who = letters == "h", letters == "c", figure.who
        named.append(
            {who.noun: letters == "f", "hat": hat, who.hat: hat, "coat": coat, who.coat: coat}
        )
    looks, owner = {}, -1
    for at, word in enumerate(re.findall(r"\w+|,", text), 1):
        owner += word in characters.FURS
        masks = [own[word] for own in (named[owner : owner + 1] if true else named) if word in own]
        if masks:
            looks[at] = np.any(masks, 0)
    return Example(text, characters.draw(scene, caption.background), looks)
