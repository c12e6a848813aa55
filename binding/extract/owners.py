"""Subjects from entities, attributes and relations, for extractors that find only those."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from ..spec import Span, Spec, Subject
from ..spec.words import WordIndex
from .lexicon import COUNTS, DETERMINERS, PRONOUNS, is_part, is_scenery
from .placing import count_of, places_in

_HAS = re.compile(
    r"(?:.* )?(?:wear\w*|dressed in|clad in|has|have|having|hold\w*|carr\w+|wield\w*)|with|'s"
)
_MAX_GAP = 6  # words between two of a subject's nouns that still go to it


def with_subjects(
    spec: Spec, index: WordIndex, told: Mapping[Span, Span | None] | None = None
) -> Spec:
    """`told` gives the owner of some entities, or None for those that are scenery."""
    places = places_in(index)
    # In "a cat on the left wearing a hat", a parser may take "on" for a link to the hat.
    placing = {index.span(first, first + 1) for first, _ in places}
    spec = replace(spec, relations=frozenset(r for r in spec.relations if r[1] not in placing))
    owner = {**_owners(spec, index), **(told or {})}
    root = {entity: _root(entity, owner) for entity in spec.entities}
    nouns = sorted(
        e
        for e in spec.entities
        if root[e] == e and index.head(e) not in PRONOUNS and not is_scenery(index.head(e))
    )
    nouns = [n for n in nouns if not is_part(index.head(n))] or nouns
    claims: dict[int, set[Span | None]] = {}
    for entity, span in (*((e, e) for e in spec.entities), *spec.attributes):
        for at in range(*index.bounds(span)):
            claims.setdefault(at, set()).add(root[entity] if root[entity] in nouns else None)
    for first, words, second in spec.relations:
        if root[first] != root[second]:
            for at in range(*index.bounds(words)):
                claims.setdefault(at, {None})
    held = {at: next(iter(who)) if len(who) == 1 else None for at, who in claims.items()}
    subjects = []
    for noun in nouns:
        stretches = _stretches(index, held, noun)
        first, stop = next((s for s in stretches if index.span(*s).overlaps(noun)), (0, 0))
        if stop:
            near = (p for (a, b), p in places.items() if first <= a <= stop or b == first)
            subjects.append(
                Subject(
                    noun,
                    frozenset(index.span(*stretch) for stretch in stretches),
                    frozenset(
                        e
                        for e in spec.entities
                        if e != noun and all(held[at] == noun for at in range(*index.bounds(e)))
                    ),
                    place=next(near, None),
                    count=count_of(index.keys[first : index.bounds(noun)[1]]),
                )
            )
    return replace(spec, subjects=tuple(subjects))


def _owners(spec: Spec, index: WordIndex) -> dict[Span, Span | None]:
    """Who has, wears or holds each entity. One that two have belongs to the later before it."""
    owner: dict[Span, Span | None] = {}
    for first, words, second in sorted(spec.relations):
        link = " ".join(index.keys[slice(*index.bounds(words))])
        if is_part(index.head(second)) or (_HAS.fullmatch(link) and link != "with"):
            if _HAS.fullmatch(link) or link == "in":
                owner[second] = first
        elif is_part(index.head(first)) and link in ("of", "on"):
            owner[first] = second
    return owner


def _root(
    entity: Span, owner: Mapping[Span, Span | None], seen: Collection[Span] = ()
) -> Span | None:
    above = owner.get(entity, entity)
    if above is None or above == entity:
        return above
    return None if above in seen else _root(above, owner, {*seen, entity})


def _stretches(
    index: WordIndex, held: Mapping[int, Span | None], noun: Span
) -> list[tuple[int, int]]:
    """Runs of a subject's words, with their articles and the free words that join them."""
    found: list[tuple[int, int]] = []
    for at in sorted(at for at, who in held.items() if who == noun):
        gap = range(found[-1][1], at) if found else None
        if gap is not None and len(gap) <= _MAX_GAP and held.keys().isdisjoint(gap):
            found[-1] = (found[-1][0], at + 1)
            continue
        first = at
        while first and first - 1 not in held and _leads(index.keys[first - 1]):
            first -= 1
        found.append((first, at + 1))
    return found


def _leads(word: str) -> bool:
    return word in DETERMINERS or word in COUNTS or word.isdigit()
