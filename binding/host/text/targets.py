"""A spec's entities and bindings in a text encoder's terms."""

import re
from dataclasses import replace

from ...guidance.targets import Relation, Targets, Word, Words
from ...spec import Span, Spec, Subject
from ...spec.directions import direction_of
from ...spec.words import WordIndex
from .tokens import Encoded

_GROUPS = """crowd group couple pair duo trio family team crew gang mob army squad choir orchestra
    audience flock herd swarm shoal fleet""".split()
_PLURAL = re.compile(
    rf"(?:[^su']s|men|people|children|mice|geese|sheep|fish|deer|们|\b(?:{'|'.join(_GROUPS)}))$",
    re.IGNORECASE,
)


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
    return _with_subjects(targets, spec, list(entities)), tuple(notes)


def _with_subjects(targets: Targets, spec: Spec, entities: list[Span]) -> Targets:
    """An entity that the user has bound by hand stands for a subject, unless one owns it."""
    owners = {at: at for at, entity in enumerate(entities) if entity in spec.chosen}
    subjects: dict[int, Subject] = {}
    for subject in spec.subjects:
        own = [at for at, entity in enumerate(entities) if subject.owns(entity)]
        if heads := [at for at in own if entities[at].overlaps(subject.noun)]:
            owners |= dict.fromkeys(own, heads[-1])
            subjects[heads[-1]] = subject
    plural = (head for head in owners.values() if _PLURAL.search(spec.text(entities[head])))
    # What was bound by hand may be a sky or a forest, which must not be drawn into one blob.
    unknown = (*plural, *(head for head in owners.values() if head not in subjects))
    counts = dict.fromkeys(unknown) | {at: s.count for at, s in subjects.items() if s.count > 1}
    placed = frozenset(at for at, subject in subjects.items() if subject.place or subject.box)
    return replace(targets, owners=owners, counts=counts, placed=placed)
