"""What every extractor's reading goes through: filters, merged mentions, phrases and notes."""

from dataclasses import replace

from ..spec import MAX_ENTITIES, Span, Spec
from ..spec.words import WordIndex
from .lexicon import COUNTS, DETERMINERS, LOOKS, MEDIA, PERSONAL, PLACES, PRONOUNS, is_style
from .mentions import merge_mentions
from .owners import with_subjects

_MAX_PHRASE = 24  # words
_REGIONS = PLACES - {"top", "base"}  # those two are things as often


def finish(spec: Spec) -> Spec:
    index, notes = WordIndex(spec.prompt), list(spec.notes)
    spec = _with_looks_split_off(without_style(spec, index), index)
    if len(spec.entities) > MAX_ENTITIES:
        notes.append(f"Only the first {MAX_ENTITIES} of {len(spec.entities)} entities were kept.")
    spec = merge_mentions(spec.only(sorted(spec.entities)[:MAX_ENTITIES]), index)
    spec = spec.only(e for e in spec.entities if index.head(e) not in PRONOUNS - PERSONAL)
    described = {entity for entity, _ in spec.attributes}
    spec = spec.only(e for e in spec.entities if e in described or not _is_frame(index, e))
    if not spec.entities:
        notes.append("Nothing to bind: no object was found in the prompt.")
    whole = (0, len(index.keys))
    phrases = {index.bounds(p) for p in spec.phrases} or _scene_graph_phrases(spec, index)
    kept = (index.span(a, b) for a, b in phrases if 1 < b - a <= _MAX_PHRASE and (a, b) != whole)
    return with_subjects(replace(spec, phrases=frozenset(kept), notes=tuple(notes)), index)


def _with_looks_split_off(spec: Spec, index: WordIndex) -> Spec:
    """A parser takes "diamond ring" for one name. Its first word is an attribute to be bound."""
    noun, looks = {entity: entity for entity in spec.entities}, set()
    for entity in spec.entities:
        first, stop = index.bounds(entity)
        if stop - first > 1 and index.keys[first] in LOOKS and "-" not in spec.text(entity):
            noun[entity] = index.span(first + 1, stop)
            looks.add((noun[entity], index.spans[first]))
    return replace(
        spec,
        entities=frozenset(noun.values()),
        attributes=frozenset((noun[e], a) for e, a in spec.attributes) | looks,
        relations=frozenset((noun[s], r, noun[o]) for s, r, o in spec.relations),
    )


def _is_frame(index: WordIndex, entity: Span) -> bool:
    """Whether a noun names the picture ("this image") or a region of it ("the background")."""
    first, stop = index.bounds(entity)
    noun, lead = index.head(entity), index.keys[first - 1] if first else ""
    return stop - first == 1 and (noun in _REGIONS or (noun in MEDIA and lead in ("this", "the")))


def without_style(spec: Spec, index: WordIndex) -> Spec:
    looks = frozenset((e, a) for e, a in spec.attributes if not is_style(index.head(a)))
    return replace(spec, attributes=looks).only(
        e for e in spec.entities if not is_style(index.head(e))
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
