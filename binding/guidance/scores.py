"""Each binding's map and score, for people to read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .losses import centres, normalise
from .targets import Targets, Words, spell

_CLEARLY = 0.05  # the least difference of scores or centres that is remarked on


@dataclass(frozen=True)
class Reading:
    label: str
    heat: Tensor  # (h, w)
    score: float | None = None  # an entity has none: its map is no sign that it was drawn
    remark: str = ""


def read_bindings(attention: Tensor, targets: Targets) -> list[Reading]:
    """For one image's attention (h, w, T). The node's help page defines the scores."""

    def heat_of(words: Words) -> Tensor:
        return attention[..., sorted({p for word in words for p in word.positions})].mean(-1)

    names, heats = _names(targets), [*map(heat_of, targets.entities)]
    found = [Reading(name, heat) for name, heat in zip(names, heats, strict=True)]
    for entity, words in targets.attributes:
        for word in words:
            heat = heat_of((word,))
            fits = [_correlation(heat, other) for other in heats]
            best = fits.index(max(fits))
            remark = f"closer to {names[best]}" if fits[best] > fits[entity] + _CLEARLY else ""
            found.append(Reading(f"{names[entity]}: {word.text}", heat, fits[entity], remark))
    for subject, words, other, direction in targets.relations:
        label, heat = f"{names[subject]} > {spell(words)} > {names[other]}", heat_of(words)
        if direction:
            offset = centres(heats[subject]) - centres(heats[other])
            along = float(offset @ offset.new_tensor(direction))
            remark = "the maps lie that way" if along > _CLEARLY else "the maps do not lie that way"
            found.append(Reading(label, heat, along, remark))
        else:
            both = sum(normalise(heats[end].flatten()) for end in (subject, other))
            found.append(Reading(label, heat, _correlation(heat, torch.as_tensor(both))))
    return found


def _names(targets: Targets) -> list[str]:
    """Entities that share a name are told apart by their attributes, or else by number."""
    nouns, looks = [*map(spell, targets.entities)], dict(targets.attributes)
    names = [
        f"{spell(looks[at])} {noun}" if nouns.count(noun) > 1 and at in looks else noun
        for at, noun in enumerate(nouns)
    ]
    return [
        f"{name} {names[: at + 1].count(name)}" if names.count(name) > 1 else name
        for at, name in enumerate(names)
    ]


def _correlation(a: Tensor, b: Tensor) -> float:
    a, b = (normalise(x.flatten()) - 1 / x.numel() for x in (a, b))
    return float(torch.cosine_similarity(a, b, 0))
