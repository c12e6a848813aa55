"""A spec's entities and bindings in a text encoder's terms."""

from ...guidance.targets import Relation, Targets, Word, Words
from ...spec import Span, Spec
from ...spec.directions import direction_of
from ...spec.words import WordIndex
from .tokens import Encoded


def locate_targets(encoders: list[Encoded], spec: Spec) -> tuple[Targets, tuple[str, ...]]:
    """The spec in positions of the conditioning, and notes for the report."""
    index, notes = WordIndex(spec.prompt), list(spec.notes)

    def words(span: Span) -> Words:
        found = [
            Word(spec.text(word), tuple(sorted({p for e in encoders for p in e.within(word)})))
            for word in index.spans[slice(*index.bounds(span))]
        ]
        kept = tuple(word for word in found if word.positions)
        if not kept:
            notes.append(f'Skipped "{spec.text(span)}": the text encoder has no token for it.')
        return kept

    entities = {span: found for span in sorted(spec.entities) if (found := words(span))}
    number = {span: i for i, span in enumerate(entities)}
    attributes: dict[int, Words] = {}
    for entity, span in sorted(spec.attributes):
        if entity in number and (found := words(span)):
            attributes[number[entity]] = attributes.get(number[entity], ()) + found
    relations = [
        Relation(number[first], found, number[second], direction_of(spec, (first, span, second)))
        for first, span, second in sorted(spec.relations)
        if first in number and second in number and (found := words(span))
    ]
    targets = Targets(tuple(entities.values()), tuple(attributes.items()), tuple(relations))
    return targets, tuple(notes)
