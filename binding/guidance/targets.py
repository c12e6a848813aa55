"""A spec in token positions: what the losses work on."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..spec.model import Direction


class Word(NamedTuple):
    text: str
    positions: tuple[int, ...]  # of its pieces in the conditioning, over all text encoders


Words = tuple[Word, ...]


class Relation(NamedTuple):
    subject: int
    words: Words
    object: int
    direction: Direction | None = None


@dataclass(frozen=True)
class Targets:
    """R-Bind's three sets. Integers index `entities`; an entity's attributes are one entry."""

    entities: tuple[Words, ...] = ()
    attributes: tuple[tuple[int, Words], ...] = ()
    relations: tuple[Relation, ...] = ()

    def extended(self, other: "Targets", offset: int) -> "Targets":
        """These targets and those of a text whose tokens start at `offset`."""
        count = len(self.entities)

        def moved(words: Words) -> Words:
            return tuple(Word(w.text, tuple(p + offset for p in w.positions)) for w in words)

        relations = (Relation(s + count, moved(r), o + count, d) for s, r, o, d in other.relations)
        return Targets(
            (*self.entities, *map(moved, other.entities)),
            (*self.attributes, *((e + count, moved(a)) for e, a in other.attributes)),
            (*self.relations, *relations),
        )

    def most_useful(self, limit: int | None) -> tuple["Targets", list[str]]:
        """At most `limit` entities, and the names of the rest.

        Those with a direction or an attribute come first, then those in any relation; among
        equals, the earliest.
        """
        worth = Counter({entity: 2 for entity, _ in self.attributes})
        worth.update({e for r in self.relations for e in (r.subject, r.object)})
        worth.update({e: 2 for r in self.relations if r.direction for e in (r.subject, r.object)})
        ranked = sorted(range(len(self.entities)), key=lambda entity: -worth[entity])
        number = {entity: i for i, entity in enumerate(sorted(ranked[:limit]))}
        kept = Targets(
            tuple(self.entities[entity] for entity in number),
            tuple((number[e], words) for e, words in self.attributes if e in number),
            tuple(
                Relation(number[s], words, number[o], direction)
                for s, words, o, direction in self.relations
                if s in number and o in number
            ),
        )
        return kept, [spell(words) for e, words in enumerate(self.entities) if e not in number]

    def describe(self) -> list[str]:
        names = [spell(entity) for entity in self.entities]
        attributes = {entity: f": {spell(words)}" for entity, words in self.attributes}
        return [
            *(name + attributes.get(entity, "") for entity, name in enumerate(names)),
            *(f"{names[s]} > {spell(words)} > {names[o]}" for s, words, o, _ in self.relations),
        ]


def spell(words: Iterable[Word]) -> str:
    return " ".join(word.text for word in words)
