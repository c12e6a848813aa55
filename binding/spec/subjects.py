"""Edits to subjects, and what the edits of entities and attributes mean for them."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from .directions import suggested_direction
from .grammar import Statement
from .model import Span, Spec, Subject
from .words import WordIndex


class SkippedError(Exception):
    """A well-formed line that does not fit this prompt."""


class AbsentError(SkippedError):
    """A line removes something that is not there."""


def apply(spec: Spec, index: WordIndex, statement: Statement, places: list[list[Span]]) -> Spec:
    """A line with a label. `places` has each reference's occurrences: one, unless it removes."""
    if statement.kind == "direction":
        return _direct(spec, statement, places)
    named, *others = places
    spans = [span for found in others for span in found]
    chosen = [s for s in spec.subjects if any(map(s.noun.overlaps, named))]
    if not chosen and statement.kind == "subject" and not statement.remove:
        chosen = [Subject(named[0], frozenset())]
        spec, spans = _with(spec, [*spec.subjects, *chosen]), [*named, *spans]
    if not chosen:
        known = ", ".join(spec.text(subject.noun) for subject in spec.subjects[:12]) or "none"
        raise SkippedError(f"{statement.references[0].source} is not a subject. They are: {known}.")
    before = spec
    for subject in chosen:
        spec = _change(spec, index, statement, subject.noun, spans)
    if statement.remove and spec == before:
        raise AbsentError(f"there is no such {statement.kind.removesuffix('s')} to remove.")
    return spec


def follow(before: Spec, spec: Spec, index: WordIndex) -> Spec:
    """Subjects after an edit of the bindings: an attribute's words go to its entity's owner."""
    kept = frozenset(pair for pair in spec.directions if pair[0] in spec.relations)
    spec = replace(spec, directions=kept)
    if not spec.subjects:
        return spec
    gone = [e for e in before.entities - spec.entities if not any(map(e.overlaps, spec.entities))]
    spec = _with(spec, (s for s in spec.subjects if not any(map(s.noun.overlaps, gone))))
    still_said = {attribute for _, attribute in spec.attributes}
    freed = [a for _, a in before.attributes - spec.attributes if a not in still_said]
    spec = give(spec, index, [*gone, *freed], None)
    changed = {attribute for _, attribute in before.attributes ^ spec.attributes}
    for attribute in sorted(changed & still_said):
        entities = [entity for entity, other in spec.attributes if other == attribute]
        owners = {next((s.noun for s in spec.subjects if s.owns(e)), None) for e in entities}
        spec = give(spec, index, [attribute], owners.pop() if len(owners) == 1 else None)
    return spec


def give(spec: Spec, index: WordIndex, spans: list[Span], noun: Span | None) -> Spec:
    """Give words to the subject with this noun, or to the scene. Nouns stay with their subjects."""

    def without(span: Span, taken: set[int]) -> Iterable[Span]:
        first, stop = index.bounds(span)
        cuts = [first - 1, *(at for at in range(first, stop) if at in taken), stop]
        return (index.span(a + 1, b) for a, b in pairwise(cuts) if b > a + 1)

    def changed(subject: Subject) -> Subject:
        if subject.noun == noun:
            fixed = index.numbers(s.noun for s in spec.subjects if s.noun != noun)
            added = [part for span in spans for part in without(span, fixed)]
            return replace(subject, words=_joined([*subject.words, *added]))
        if not any(map(subject.owns, spans)):
            return subject
        taken = index.numbers(spans) - index.numbers([subject.noun])
        words = frozenset(part for span in subject.words for part in without(span, taken))
        parts = frozenset(part for part in subject.parts if taken.isdisjoint(index.numbers([part])))
        return replace(subject, words=words, parts=parts)

    return _with(spec, map(changed, spec.subjects))


def _change(spec: Spec, index: WordIndex, line: Statement, noun: Span, spans: list[Span]) -> Spec:
    def setting(**values: Any) -> Spec:
        return _with(spec, (replace(s, **values) if s.noun == noun else s for s in spec.subjects))

    (subject,) = (s for s in spec.subjects if s.noun == noun)
    if line.kind not in ("subject", "parts"):
        default = getattr(Subject(noun, frozenset()), line.kind)
        return setting(**{line.kind: default if line.remove else line.value})
    if line.remove:
        if not spans:
            return _with(spec, (s for s in spec.subjects if s is not subject))
        if line.kind == "parts":
            return setting(
                parts=frozenset(p for p in subject.parts if not any(map(p.overlaps, spans)))
            )
        own = (
            Span(max(a.start, b.start), min(a.end, b.end))
            for a in spans
            for b in subject.words
            if a.overlaps(b)
        )
        return give(spec, index, list(own), None)
    others = [s for s in spec.subjects if s is not subject]
    # A subject whose noun is given away is merged into the one that gets it.
    merged = [s for s in others if any(map(s.noun.overlaps, spans))]
    given = [*spans, *(span for s in merged for span in s.words)]
    taken = index.numbers(given)
    parts = [part for s in others for part in s.parts if index.numbers([part]) <= taken]
    after = setting(parts=subject.parts.union(parts, spans if line.kind == "parts" else ()))
    after = give(_with(after, (s for s in after.subjects if s not in merged)), index, given, noun)
    return _without_torn(spec, after, parts)


def _without_torn(before: Spec, spec: Spec, parts: list[Span]) -> Spec:
    """Without the bindings that lay within one subject and now reach into another."""

    def is_torn(*ends: Span) -> bool:
        owners = sum(any(map(subject.owns, ends)) for subject in spec.subjects)
        return owners > 1 and any(all(map(subject.owns, ends)) for subject in before.subjects)

    torn = {r for r in spec.relations if (r[0] in parts or r[2] in parts) and is_torn(r[0], r[2])}
    return replace(
        spec,
        attributes=frozenset(pair for pair in spec.attributes if not is_torn(*pair)),
        relations=spec.relations - torn,
        directions=frozenset(pair for pair in spec.directions if pair[0] not in torn),
    )


def _direct(spec: Spec, statement: Statement, places: list[list[Span]]) -> Spec:
    named = [
        relation
        for relation in spec.relations
        if all(any(map(part.overlaps, found)) for part, found in zip(relation, places, strict=True))
    ]
    if not named:
        raise SkippedError("there is no such relation. Add it first, on a line of its own.")
    way: Any = None if statement.remove else statement.value
    stored = {pair for pair in spec.directions if pair[0] not in named}
    stored |= {(relation, way) for relation in named if way != suggested_direction(spec, relation)}
    return replace(spec, directions=frozenset(stored))


def _joined(spans: list[Span]) -> frozenset[Span]:
    """Overlapping stretches as one."""
    joined: list[Span] = []
    for span in sorted(spans):
        if joined and joined[-1].overlaps(span):
            joined[-1] = Span(joined[-1].start, max(joined[-1].end, span.end))
        else:
            joined.append(span)
    return frozenset(joined)


def _with(spec: Spec, subjects: Iterable[Subject]) -> Spec:
    return replace(spec, subjects=tuple(sorted(subjects, key=lambda subject: subject.noun)))
