"""The spec: a prompt and character spans in it. It does not depend on any model."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..errors import BindingError

MAX_PROMPT = 20_000
MAX_ENTITIES = 256


class Span(NamedTuple):
    """`prompt[start:end]`, from the start of a word to the end of a word."""

    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end


@dataclass(frozen=True)
class Spec:
    """Entities do not overlap, and attributes and relations refer only to listed entities."""

    prompt: str
    entities: frozenset[Span] = frozenset()
    attributes: frozenset[tuple[Span, Span]] = frozenset()  # entity, attribute
    relations: frozenset[tuple[Span, Span, Span]] = frozenset()  # subject, relation, object
    phrases: frozenset[Span] = frozenset()  # noun phrases
    notes: tuple[str, ...] = field(default=(), compare=False)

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
