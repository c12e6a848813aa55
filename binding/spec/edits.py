"""Applying the text form to a spec: plain lines add, `-` lines remove."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, get_args

from ..errors import BindingError
from . import subjects
from .grammar import Label, Statement, parse
from .locating import Locator, Places
from .model import MAX_ENTITIES, Span, Spec, check_length
from .subjects import AbsentError, SkippedError
from .text import reference
from .words import WordIndex

MAX_EDITS = 200_000
_LINES_NAMED = 4


class Outcome(NamedTuple):
    spec: Spec
    applied: list[tuple[Statement, Places]]
    skipped: list[Statement]


def apply_edits(spec: Spec, edits: str) -> Spec:
    """A line that does not fit the prompt is noted and skipped; a malformed one is an error."""
    return outcome(Locator(spec), edits).spec


def outcome(locator: Locator, edits: str) -> Outcome:
    """A move, which takes words from one thing and gives them to another, is whole or skipped."""
    check_length(edits, "text of the edits", MAX_EDITS)
    statements, base = parse(edits), locator.reading
    moves, barred = _moves(statements), dict[int, str]()
    while True:
        spec, applied, failed = _attempt(locator, statements, barred)
        halves = {i: f for f in failed for i in moves.get(f, ()) if i not in barred}
        if not halves:
            break
        for i, cause in halves.items():
            lines = sorted({statements[other].line for other in moves[i]})
            barred[i] = _skipped(statements[moves[i][-1]], lines, failed[cause])
    alone = {i: _skipped(statements[i], [statements[i].line], why) for i, why in failed.items()}
    notes = [note for _, note in sorted((barred | alone).items())]
    for i, places in applied.items():
        if not statements[i].written_for:
            notes += _doubts(base, spec, locator.index, statements[i], places)
    return Outcome(
        replace(
            spec, notes=(*base.notes, *dict.fromkeys(notes)), chosen=spec.chosen & spec.entities
        ),
        [(statements[i], places) for i, places in applied.items()],
        [statements[i] for i in sorted(barred | alone)],
    )


def _attempt(
    locator: Locator, statements: list[Statement], barred: dict[int, str]
) -> tuple[Spec, dict[int, Places], dict[int, str]]:
    """The spec, where each applied statement's words stand, and why each of the others failed."""
    spec, index, applied, failed = locator.reading, locator.index, {}, {}
    guessed = set(spec.attributes)
    for i, statement in enumerate(statements):
        if i in barred:
            continue
        try:
            places = locator.locate(spec, statement)
            if statement.kind in get_args(Label):
                spec = subjects.apply(spec, index, statement, places)
            else:
                changed = (_remove if statement.remove else _add)(spec, statement, places)
                if statement.kind == "attribute" and not statement.remove:
                    changed = _settled(changed, guessed, statement, places)
                spec = subjects.follow(spec, changed, index)
            applied[i] = places
        except SkippedError as error:
            if isinstance(error, AbsentError) and statement.written_for:
                applied[i] = places  # the words are the same, and the reader now agrees
            else:
                failed[i] = str(error)
        if max(len(spec.entities), len(spec.subjects)) > MAX_ENTITIES:
            raise BindingError(
                f"Line {statement.line} of the edits passes the limit of {MAX_ENTITIES} entities."
            )
    return spec, applied, failed


def _settled(
    spec: Spec, guessed: set[tuple[Span, Span]], statement: Statement, places: Places
) -> Spec:
    """The editor's lines name all that an attribute describes, so the reader's guesses go."""
    (entity,), (words,) = places
    guessed -= {(e, a) for e, a in guessed if e.overlaps(entity) and a == words}
    wrong = {pair for pair in guessed if statement.written_for and pair[1].overlaps(words)}
    return replace(spec, attributes=spec.attributes - wrong)


def _moves(statements: list[Statement]) -> dict[int, list[int]]:
    """For each statement of a move, all of them: lines that remove and add the same words."""
    groups = defaultdict(list)
    for i, statement in enumerate(statements):
        if statement.kind in ("entity", "attribute", "relation", "subject"):
            moved = statement.references[:2][-1]
            name = (tuple(moved.before), tuple(moved.words), tuple(moved.after), moved.number)
            groups[statement.written_for, name].append(i)
    both = (g for g in groups.values() if len({statements[i].remove for i in g}) == 2)
    return {i: group for group in both for i in group}


def _skipped(statement: Statement, lines: list[int], why: str) -> str:
    if statement.written_for:  # made by a click, so its line number would say little
        return f"Skipped the correction `{statement.text}`: {why}"
    numbers = " and ".join(map(str, lines[:_LINES_NAMED]))
    return f"Skipped line{'s' * (len(lines) > 1)} {numbers} of the edits: {why}"


def _doubts(
    base: Spec, spec: Spec, index: WordIndex, statement: Statement, places: Places
) -> Iterator[str]:
    """A line may have been meant for another prompt if it takes a word that is spoken for."""
    if statement.kind != "attribute" or statement.remove:
        return
    (entity,), (words,) = places
    holders = [pair for pair in base.attributes & spec.attributes if pair[1].overlaps(words)]
    is_given = any(e.overlaps(entity) and a == words for e, a in spec.attributes)
    if holders and is_given and not any(e.overlaps(entity) for e, _ in holders):
        other, attribute = (reference(index, span) for span in min(holders))
        yield (
            f'Check line {statement.line} of the edits: it gives "{spec.text(words)}" to '
            f'"{spec.text(entity)}", but in this prompt that also describes '
            f'"{spec.text(min(holders)[0])}". To move it, add `- {other}: {attribute}`.'
        )


def _add(spec: Spec, statement: Statement, places: Places) -> Spec:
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


def _remove(spec: Spec, statement: Statement, places: Places) -> Spec:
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
        # "bear" names a teddy bear, but "forest" does not name a forest ranger.
        rest = spec.only(e for e in spec.entities if not named([Span(e.end - 1, e.end)]))
    if rest == spec:
        raise AbsentError(f"there is no such {statement.kind} to remove.")
    return rest
