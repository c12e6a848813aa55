"""What every extractor's reading goes through: filters, merged mentions, phrases and notes."""

import re
from dataclasses import replace

from ..spec import MAX_ENTITIES, Span, Spec, Subject
from ..spec.words import WordIndex
from .lexicon import COUNTS, DETERMINERS, LOOKS, MEDIA, PERSONAL, PLACES, PRONOUNS, is_style
from .mentions import merge_mentions

_MAX_PHRASE = 24  # words
_MAKE = re.compile(r"[A-Z][a-z]+ (?:[A-Z]\w*|\d+)")  # "Ford Focus" and "Boeing 747" are no style
_STAND_INS = PRONOUNS | {"one", "other", "another"}
_REGIONS = PLACES - {"top", "base"}  # those two are things as often


def finish(spec: Spec) -> Spec:
    index, notes = WordIndex(spec.prompt), list(spec.notes)
    spec = _with_looks_split_off(without_style(_with_makes_whole(spec), index), index)
    spec = _in_step_with_subjects(spec)
    if len(spec.entities) > MAX_ENTITIES:
        notes.append(f"Only the first {MAX_ENTITIES} of {len(spec.entities)} entities were kept.")
    spec = merge_mentions(spec.only(sorted(spec.entities)[:MAX_ENTITIES]), index)
    spec = spec.only(e for e in spec.entities if index.head(e) not in PRONOUNS - PERSONAL)
    described = {entity for entity, _ in spec.attributes}
    spec = spec.only(e for e in spec.entities if e in described or not _is_frame(index, e))
    spec = _with_nouns_as_entities(spec, index)
    if not spec.entities:
        notes.append("Nothing to bind: no object was found in the prompt.")
    whole = (0, len(index.keys))
    phrases = {index.bounds(p) for p in spec.phrases} or _scene_graph_phrases(spec, index)
    kept = (index.span(a, b) for a, b in phrases if 1 < b - a <= _MAX_PHRASE and (a, b) != whole)
    return replace(spec, phrases=frozenset(kept), notes=tuple(notes))


def _in_step_with_subjects(spec: Spec) -> Spec:
    """No entity or attribute reaches from one subject into another."""

    def is_shared(*spans: Span) -> bool:
        return sum(any(map(subject.owns, spans)) for subject in spec.subjects) > 1

    spec = spec.only(entity for entity in spec.entities if not is_shared(entity))
    return replace(spec, attributes=frozenset(a for a in spec.attributes if not is_shared(*a)))


def _with_nouns_as_entities(spec: Spec, index: WordIndex) -> Spec:
    """Each subject's noun and parts become entities that lie within its words."""
    entities = set(spec.entities)

    def fitted(subject: Subject) -> Subject:
        inside = [e for e in entities for w in subject.words if w.start <= e.start < e.end <= w.end]
        described = (e for e, a in spec.attributes if e in inside and a.overlaps(subject.noun))
        named = [e for e in inside if e.overlaps(subject.noun)] or [*described]
        noun = max(named, default=subject.noun)
        is_needed = len(spec.subjects) > 1 or not inside  # for guidance to aim at
        is_needed &= index.head(noun) not in _STAND_INS
        if is_needed and len(entities) < MAX_ENTITIES and not any(map(noun.overlaps, entities)):
            entities.add(noun)
        parts = (e for e in inside if e != noun and any(map(e.overlaps, subject.parts)))
        return replace(subject, noun=noun, parts=frozenset(parts))

    subjects = tuple(map(fitted, spec.subjects))
    added = entities - spec.entities
    kept = (a for a in spec.attributes if not any(map(a[1].overlaps, added)))
    before = ((noun, index.bounds(noun)[0] - 1) for noun in added)
    looks = ((noun, index.spans[at]) for noun, at in before if at >= 0 and index.keys[at] in LOOKS)
    return replace(
        spec,
        entities=frozenset(entities),
        attributes=frozenset([*kept, *(a for a in looks if not any(map(a[1].overlaps, entities)))]),
        relations=frozenset(r for r in spec.relations if not any(map(r[1].overlaps, added))),
        subjects=subjects,
    )


def _with_looks_split_off(spec: Spec, index: WordIndex) -> Spec:
    """A parser takes "diamond ring" for one name. Its first word is an attribute to be bound."""
    noun, looks = {}, set()
    for entity in spec.entities:
        first, stop = index.bounds(entity)
        if stop - first > 1 and index.keys[first] in LOOKS and "-" not in spec.text(entity):
            noun[entity] = index.span(first + 1, stop)
            looks.add((noun[entity], index.spans[first]))
    spec = _renamed(spec, noun)
    return replace(spec, attributes=spec.attributes | looks)


def _with_makes_whole(spec: Spec) -> Spec:
    """A subject called "Boeing 747" is one entity, whatever the parser made of the two words."""
    makes = [s.noun for s in spec.subjects if _MAKE.fullmatch(spec.text(s.noun))]
    inside = ((e, m) for m in makes for e in spec.entities if m.start <= e.start < e.end <= m.end)
    return _renamed(spec, dict(inside))


def _renamed(spec: Spec, names: dict[Span, Span]) -> Spec:
    new = {entity: names.get(entity, entity) for entity in spec.entities}
    return replace(
        spec,
        entities=frozenset(new.values()),
        attributes=frozenset((new[e], a) for e, a in spec.attributes if not a.overlaps(new[e])),
        relations=frozenset((new[s], r, new[o]) for s, r, o in spec.relations if new[s] != new[o]),
    )


def _is_frame(index: WordIndex, entity: Span) -> bool:
    """Whether a noun names the picture ("this image") or a region of it ("the background")."""
    first, stop = index.bounds(entity)
    noun, lead = index.head(entity), index.keys[first - 1] if first else ""
    return stop - first == 1 and (noun in _REGIONS or (noun in MEDIA and lead in ("this", "the")))


def without_style(spec: Spec, index: WordIndex) -> Spec:
    looks = frozenset((e, a) for e, a in spec.attributes if not is_style(index.head(a)))
    described = {entity for entity, _ in looks}
    return replace(spec, attributes=looks).only(
        e
        for e in spec.entities
        if not is_style(index.head(e)) or (e in described and _MAKE.fullmatch(spec.text(e)))
    )


def _scene_graph_phrases(spec: Spec, index: WordIndex) -> set[tuple[int, int]]:
    """Each entity with the words that lead up to it, and each stretch over two related ones."""
    leading: dict[Span, set[int]] = {entity: set() for entity in spec.entities}
    for entity, attribute in spec.attributes:
        leading[entity].update(range(*index.bounds(attribute)))
    phrases = {}
    for entity, own in leading.items():
        first, stop = index.bounds(entity)
        while first - 1 in own or (
            first - 2 in own and first in own and index.keys[first - 1] == "and"
        ):
            first -= 1
        for kind in (COUNTS, DETERMINERS):
            if first and index.keys[first - 1] in kind:
                first -= 1
        phrases[entity] = (first, stop)
    pairs = (sorted([phrases[s], index.bounds(r), phrases[o]]) for s, r, o in spec.relations)
    return {*phrases.values(), *((pair[0][0], pair[-1][1]) for pair in pairs)}
