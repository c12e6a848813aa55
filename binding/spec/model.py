"""The spec: a prompt and character spans in it. It does not depend on any model."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ..errors import BindingError

MAX_PROMPT = 20_000
MAX_ENTITIES = 256
MAX_COUNT = 9999

Place = Literal["left", "right", "top", "bottom", "center"]
Direction = tuple[int, int]  # down and right, from a relation's object to its subject


class Span(NamedTuple):
    """`prompt[start:end]`, from the start of a word to the end of a word."""

    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end


Relation = tuple[Span, Span, Span]  # subject, words, object


class Box(NamedTuple):
    """Edges, in percent of the picture's width and height."""

    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True)
class Subject:
    """A person, animal or main object that is drawn apart from the others."""

    noun: Span  # the words that name it, at its first mention
    words: frozenset[Span]  # every stretch that is about it alone, its noun and parts included
    parts: frozenset[Span] = frozenset()  # the nouns of what it is made of, wears or holds
    place: Place | None = None
    box: Box | None = None
    count: int = 1

    def owns(self, span: Span) -> bool:
        return any(map(span.overlaps, self.words))


@dataclass(frozen=True)
class Spec:
    """Entities do not overlap, and attributes and relations refer only to listed entities.

    Subjects share no word, and stand in the order of their nouns. Words that no subject owns are
    scene words. A relation is between two subjects if its entities overlap their nouns.
    """

    prompt: str
    entities: frozenset[Span] = frozenset()
    attributes: frozenset[tuple[Span, Span]] = frozenset()  # entity, attribute
    relations: frozenset[Relation] = frozenset()
    phrases: frozenset[Span] = frozenset()  # noun phrases
    subjects: tuple[Subject, ...] = ()
    # For relations whose direction, or lack of one, is not what their words suggest.
    directions: frozenset[tuple[Relation, Direction | None]] = frozenset()
    notes: tuple[str, ...] = field(default=(), compare=False)
    # Entities that the user's edits have added or bound. R-Bind guides them even if no subject
    # owns them. They are no part of the text form.
    chosen: frozenset[Span] = field(default=frozenset(), compare=False)

    def text(self, span: Span) -> str:
        return self.prompt[span.start : span.end]

    def only(self, entities: Iterable[Span]) -> "Spec":
        """This spec with only some of its entities, and their bindings."""
        kept = frozenset(entities)
        return replace(
            self,
            entities=kept,
            attributes=frozenset((e, a) for e, a in self.attributes if e in kept),
            relations=frozenset((s, r, o) for s, r, o in self.relations if {s, o} <= kept),
        )


def check_length(text: str, what: str = "prompt", limit: int = MAX_PROMPT) -> None:
    if len(text) > limit:
        raise BindingError(
            f"The {what} has {len(text):,} characters; the limit is {limit:,}. Shorten it."
        )
