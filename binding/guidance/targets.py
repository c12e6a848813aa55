"""A spec in token positions: what the losses work on."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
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
    # Each subject's entity owns itself and its parts. The scene's entities have no owner.
    owners: Mapping[int, int] = field(default_factory=dict)
    # Of the subjects that may be several. None where the prompt gives no number.
    counts: Mapping[int, int | None] = field(default_factory=dict)
    placed: frozenset[int] = frozenset()  # subjects with a place or a box, which regions see to

    def extended(self, other: "Targets", offset: int) -> "Targets":
        """These targets and those of a text whose tokens start at `offset`."""

        def moved(words: Words) -> Words:
            return tuple(Word(w.text, tuple(p + offset for p in w.positions)) for w in words)

        more = other._renumbered(range(len(other.entities)), len(self.entities), moved)
        return Targets(
            self.entities + more.entities,
            self.attributes + more.attributes,
            self.relations + more.relations,
            {**self.owners, **more.owners},
            {**self.counts, **more.counts},
            self.placed | more.placed,
        )

    def most_useful(self, limit: int | None) -> tuple["Targets", list[str]]:
        """At most `limit` entities, and the names of the rest.

        Subjects come first, then entities with a direction or an attribute, then those in any
        relation; among equals, the earliest.
        """
        worth = Counter({entity: 2 for entity, _ in self.attributes})
        worth.update({e for r in self.relations for e in (r.subject, r.object)})
        worth.update({e: 2 for r in self.relations if r.direction for e in (r.subject, r.object)})
        worth.update(dict.fromkeys(self.owners.values(), 9))
        ranked = sorted(range(len(self.entities)), key=lambda entity: -worth[entity])
        kept = sorted(ranked[:limit])
        rest = [spell(words) for e, words in enumerate(self.entities) if e not in kept]
        return self._renumbered(kept), rest

    def _renumbered(
        self, kept: Iterable[int], first: int = 0, moved: Callable[[Words], Words] = tuple
    ) -> "Targets":
        number = {entity: i for i, entity in enumerate(kept, first)}
        return Targets(
            tuple(moved(self.entities[entity]) for entity in number),
            tuple((number[e], moved(words)) for e, words in self.attributes if e in number),
            tuple(
                Relation(number[s], moved(words), number[o], direction)
                for s, words, o, direction in self.relations
                if s in number and o in number
            ),
            {number[e]: number[o] for e, o in self.owners.items() if e in number and o in number},
            {number[e]: count for e, count in self.counts.items() if e in number},
            frozenset(number[e] for e in self.placed if e in number),
        )


def spell(words: Iterable[Word]) -> str:
    return " ".join(word.text for word in words)


def folded(words: Iterable[Word]) -> tuple[str, ...]:
    return tuple(word.text.lower() for word in words)
