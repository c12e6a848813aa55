"""A spec in token positions: what the losses work on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Word(NamedTuple):
    text: str
    positions: tuple[int, ...]  # of its pieces in the conditioning, over all text encoders


Words = tuple[Word, ...]


@dataclass(frozen=True)
class Targets:
    """R-Bind's three sets. Integers index `entities`; an entity's attributes are one entry."""

    entities: tuple[Words, ...] = ()
    attributes: tuple[tuple[int, Words], ...] = ()
    relations: tuple[tuple[int, Words, int], ...] = ()

    def extended(self, other: "Targets", offset: int) -> "Targets":
        """These targets and those of a text whose tokens start at `offset`."""
        count = len(self.entities)

        def moved(words: Words) -> Words:
            return tuple(Word(w.text, tuple(p + offset for p in w.positions)) for w in words)

        return Targets(
            (*self.entities, *map(moved, other.entities)),
            (*self.attributes, *((e + count, moved(a)) for e, a in other.attributes)),
            (*self.relations, *((s + count, moved(r), o + count) for s, r, o in other.relations)),
        )

    def describe(self) -> list[str]:
        names = [_spell(entity) for entity in self.entities]
        attributes = {entity: f": {_spell(words)}" for entity, words in self.attributes}
        return [
            *(name + attributes.get(entity, "") for entity, name in enumerate(names)),
            *(f"{names[s]} > {_spell(words)} > {names[o]}" for s, words, o in self.relations),
        ]


def _spell(words: Iterable[Word]) -> str:
    return " ".join(word.text for word in words)
