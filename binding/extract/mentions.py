"""Making one entity of a thing's several mentions: pronouns, and "the cat" after "a cat"."""

from dataclasses import replace

from ..spec import Span, Spec
from ..spec.words import WordIndex
from .lexicon import PERSONAL, PRONOUNS

_MALE = frozenset(["man", "boy", "guy", "1boy", "king", "gentleman", "father", "prince"])
_FEMALE = frozenset(["woman", "girl", "lady", "1girl", "queen", "mother", "princess"])
_PEOPLE = _MALE | _FEMALE | {"person", "child", "people", "men", "women", "children"}


def merge_mentions(spec: Spec, index: WordIndex) -> Spec:
    """Move each later mention's bindings to the first. A pronoun with no antecedent stays."""
    words = {e: index.keys[slice(*index.bounds(e))] for e in spec.entities}
    described: dict[Span, dict[int, str]] = {entity: {} for entity in spec.entities}
    for entity, attribute in spec.attributes:
        described[entity].update({i: index.keys[i] for i in range(*index.bounds(attribute))})
    partners: dict[Span, set[Span]] = {entity: set() for entity in spec.entities}
    for subject, _, other in spec.relations:
        partners[subject].add(other)
        partners[other].add(subject)
    objects = {other for _, _, other in spec.relations}

    first: dict[Span, Span] = {}
    earlier: list[Span] = []
    for entity in sorted(spec.entities):
        related = {first.get(partner, partner) for partner in partners[entity]}
        candidates = [e for e in earlier if e not in related]
        head, at = words[entity][-1], index.bounds(entity)[0] - 1
        if head in PRONOUNS:
            fitting = [e for e in candidates if _agrees(head, words[e][-1])]
            candidates = [e for e in fitting if e not in objects][-1:] or fitting[-1:]
        else:
            own = set()
            while at in described[entity]:
                own.add(described[entity][at])
                at -= 1
            definite = at >= 0 and index.keys[at] == "the"
            same = (
                e
                for e in candidates
                if definite and words[e][-len(words[entity]) :] == words[entity]
            )
            candidates = [e for e in same if own <= set(described[e].values())]
        first[entity] = candidates[0] if len(candidates) == 1 else entity
        if first[entity] == entity:
            earlier.append(entity)
    relations = ((first[s], r, first[o]) for s, r, o in spec.relations)
    return replace(
        spec,
        entities=frozenset(first.values()),
        attributes=frozenset((first[e], a) for e, a in spec.attributes),
        relations=frozenset((s, r, o) for s, r, o in relations if s != o),
    )


def _agrees(pronoun: str, noun: str) -> bool:
    plural = noun.endswith(("s", "men", "people", "children")) and not noun.endswith("ss")
    if noun in PRONOUNS:
        return noun == pronoun or (noun in PERSONAL and pronoun in ("him", "her", "them"))
    if pronoun in ("they", "them"):
        return plural or noun == "person"
    if pronoun == "it":
        return not plural and noun not in _PEOPLE
    return not plural and noun not in (_FEMALE if pronoun in ("he", "him") else _MALE)
