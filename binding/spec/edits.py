"""Applying the text form to a spec: plain lines add, `-` lines remove."""

from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

from ..errors import BindingError
from . import subjects
from .grammar import Label, Statement, parse
from .model import MAX_ENTITIES, Span, Spec, check_length
from .subjects import SkippedError
from .text import reference
from .words import WordIndex

MAX_EDITS = 200_000
_SHOWN = 12


def apply_edits(spec: Spec, edits: str) -> Spec:
    """A line that does not fit the prompt is noted and skipped; a malformed one is an error."""
    check_length(edits, "text of the edits", MAX_EDITS)
    index, notes = WordIndex(spec.prompt), []
    for statement in parse(edits):
        try:
            places = _locate(spec, index, statement)
            if statement.kind in get_args(Label):
                spec = subjects.apply(spec, index, statement, places)
            else:
                changed = (_remove if statement.remove else _add)(spec, statement, places)
                spec = subjects.follow(spec, changed, index)
        except SkippedError as skipped:
            notes.append(f"Skipped line {statement.line} of the edits: {skipped}")
        if max(len(spec.entities), len(spec.subjects)) > MAX_ENTITIES:
            raise BindingError(
                f"Line {statement.line} of the edits passes the limit of {MAX_ENTITIES} entities."
            )
    return replace(
        spec, notes=(*spec.notes, *dict.fromkeys(notes)), chosen=spec.chosen & spec.entities
    )


def _locate(spec: Spec, index: WordIndex, statement: Statement) -> list[list[Span]]:
    """Where each of a statement's references stands in the prompt."""
    places = []
    for wanted in statement.references:
        spans = [index.span(*bounds) for bounds in wanted.occurrences(index)]
        if not spans:
            known = ", ".join(map(spec.text, sorted(spec.entities)[:_SHOWN])) or "none"
            raise SkippedError(f"{wanted.source} is not in the prompt. Its entities are: {known}.")
        if len(spans) > 1 and not statement.remove:
            choices = " or ".join(reference(index, span) for span in spans[:2])
            raise SkippedError(
                f"{wanted.source} is in the prompt {len(spans)} times. Pick one, as in {choices}."
            )
        places.append(spans)
    return places


def _add(spec: Spec, statement: Statement, places: list[list[Span]]) -> Spec:
    spans = [found[0] for found in places]
    if statement.kind == "phrase":
        return replace(spec, phrases=spec.phrases | {spans[0]})
    if statement.kind == "entity":
        return set_entity(spec, spans[0])
    spec, entity = _entity_at(spec, spans[0])
    if statement.kind == "attribute":
        if entity.overlaps(spans[1]):
            raise SkippedError(
                f'"{spec.text(spans[1])}" is part of the entity "{spec.text(entity)}". '
                "First shorten the entity, with a line that holds only its noun."
            )
        return replace(spec, attributes=spec.attributes | {(entity, spans[1])})
    spec, other = _entity_at(spec, spans[2])
    if other == entity:
        raise SkippedError("a relation needs two different entities.")
    return replace(spec, relations=spec.relations | {(entity, spans[1], other)})


def _entity_at(spec: Spec, span: Span) -> tuple[Spec, Span]:
    """The entity that some words touch ("bear" in "teddy bear"), or a new one."""
    entity = max((e for e in spec.entities if e.overlaps(span)), default=span)
    return replace(spec, entities=spec.entities | {entity}, chosen=spec.chosen | {entity}), entity


def set_entity(spec: Spec, span: Span) -> Spec:
    """Add an entity. It takes the place, and the bindings, of any that it overlaps."""

    def moved(entity: Span) -> Span:
        return span if entity.overlaps(span) else entity

    attributes = ((moved(e), a) for e, a in spec.attributes)
    relations = ((moved(s), r, moved(o)) for s, r, o in spec.relations)
    return replace(
        spec,
        entities=frozenset(map(moved, spec.entities)) | {span},
        chosen=frozenset(map(moved, spec.chosen)) | {span},
        attributes=frozenset((e, a) for e, a in attributes if not e.overlaps(a)),
        relations=frozenset((s, r, o) for s, r, o in relations if s != o),
    )


def _remove(spec: Spec, statement: Statement, places: list[list[Span]]) -> Spec:
    def named(item: Iterable[Span]) -> bool:
        pairs = zip(item, places, strict=True)
        return all(any(span.overlaps(place) for place in found) for span, found in pairs)

    if statement.kind == "phrase":
        rest = replace(spec, phrases=spec.phrases.difference(places[0]))
    elif statement.kind == "attribute":
        rest = replace(spec, attributes=frozenset(a for a in spec.attributes if not named(a)))
    elif statement.kind == "relation":
        rest = replace(spec, relations=frozenset(r for r in spec.relations if not named(r)))
    else:
        rest = spec.only(entity for entity in spec.entities if not named([entity]))
    if rest == spec:
        raise SkippedError(f"there is no such {statement.kind} to remove.")
    return rest
