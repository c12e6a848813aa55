"""Subjects from entities, attributes and relations, where an LLM's reply names no owners."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from ..spec import Span, Spec, Subject
from ..spec.words import WordIndex
from .lexicon import COUNTS, DETERMINERS, PRONOUNS, is_part, is_scenery
from .placing import count_of, places_in
from .prompt import STOPS

_HAS = re.compile(
    r"(?:.* )?(?:wear\w*|dressed in|clad in|has|have|having|hold\w*|carr\w+|wield\w*)|with|'s"
)
_MAX_GAP = 6  # words between two of a subject's nouns that still go to it


def with_subjects(spec: Spec, told: Mapping[Span, Span | None]) -> Spec:
    """`told` gives the owner of some entities, or None for those that are scenery."""
    index = WordIndex(spec.prompt)
    places = places_in(index)
    # In "a cat on the left wearing a hat", a parser may take "on" for a link to the hat.
    placing = {index.spans[first] for first, _ in places}
    spec = replace(spec, relations=frozenset(r for r in spec.relations if r[1] not in placing))
    subject_of = _subjects_of(spec, index, {**_owners(spec, index), **told})
    held = _held_words(spec, index, subject_of)
    subjects = []
    for noun in sorted(e for e in spec.entities if subject_of[e] == e):
        stretches = _stretches(index, held, noun)
        first, stop = next(s for s in stretches if index.span(*s).overlaps(noun))
        said = (place for (a, b), place in places.items() if first <= a <= stop or b == first)
        subjects.append(
            Subject(
                noun,
                frozenset(index.span(*stretch) for stretch in stretches),
                frozenset(e for e in spec.entities if e != noun and subject_of[e] == noun),
                place=next(said, None),
                count=count_of(spec.prompt[index.spans[first].start : noun.end]),
            )
        )
    return replace(spec, subjects=tuple(subjects))


def _subjects_of(
    spec: Spec, index: WordIndex, owner: Mapping[Span, Span | None]
) -> dict[Span, Span | None]:
    """The noun of the subject that each entity is, or is a part of."""
    root = {entity: _root(entity, owner) for entity in spec.entities}
    heads = {e: index.head(e) for e in spec.entities if root[e] == e}
    things = [e for e, head in heads.items() if head not in PRONOUNS and not is_scenery(head)]
    nouns = [e for e in things if not is_part(heads[e])]
    nouns = nouns or (things if len(things) == len(spec.entities) < 4 else [])  # a hat and a scarf
    for part in set(things) - set(nouns):  # a tag, which goes to the one subject of its block
        near = [n for n in nouns if not STOPS.search(spec.prompt, *sorted([n.start, part.start]))]
        root[part] = near[0] if len(near) == 1 else None
    return {entity: top if top in nouns else None for entity, top in root.items()}


def _held_words(
    spec: Spec, index: WordIndex, subject_of: Mapping[Span, Span | None]
) -> dict[int, Span | None]:
    """The words that are bound, each with its subject, or with None if it has not just one."""
    held: dict[int, Span | None] = {}
    for entity, attribute in spec.attributes:
        for at in range(*index.bounds(attribute)):
            noun = subject_of[entity]
            held[at] = noun if held.get(at, noun) == noun else None
    for first, words, second in spec.relations:
        if subject_of[first] != subject_of[second]:
            held |= dict.fromkeys(range(*index.bounds(words)))
    for entity, noun in subject_of.items():
        held |= dict.fromkeys(range(*index.bounds(entity)), noun)
    return held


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
        if (
            gap is not None
            and len(gap) <= _MAX_GAP
            and held.keys().isdisjoint(gap)
            and not STOPS.search(index.prompt, *index.span(gap.start - 1, at + 1))
        ):
            found[-1] = (found[-1][0], at + 1)
            continue
        first = at
        while first and first - 1 not in held and _leads(index, first - 1):
            first -= 1
        found.append((first, at + 1))
    return found


def _leads(index: WordIndex, at: int) -> bool:
    """Whether a word is an article or a number that belongs to the next word."""
    word, between = index.keys[at], index.prompt[index.spans[at].end : index.spans[at + 1].start]
    return (word in DETERMINERS | COUNTS or word.isdigit()) and not between.strip(" ([{")
