"""Making one entity of a thing's several mentions: "a cat", then "the cat", then "it"."""

from dataclasses import replace

from ..spec import Span, Spec
from ..spec.breaks import BREAK
from ..spec.words import WordIndex
from .lexicon import COLOURS, COUNTS, FEMALE, LOOKS, MALE, PERSONAL, POSSESSIVES, PRONOUNS

_CROWDS = frozenset(["people", "men", "women", "children", "girls", "boys", "2girls", "2boys"])
_PEOPLE = MALE | FEMALE | _CROWDS | {"person", "child"}
_KNOWN = POSSESSIVES | {"the", "this", "that", "these", "those", "both"}
_NEW = COUNTS | {"a", "an", "another", "other", "some", "more", "second", "third"}
# Two mentions that each have a word of the same kind, and not the same word, are two things.
_RIVALS = (
    COLOURS,
    LOOKS - COLOURS | {"wooden", "metallic"},
    frozenset(["left", "right", "front", "back", "top", "bottom", "first", "second"]),
    frozenset(["big", "large", "small", "little", "tiny", "huge", "tall", "short", "long"]),
    frozenset(["old", "young", "new", "adult", "baby"]),
)


def merge_mentions(spec: Spec, index: WordIndex) -> Spec:
    """Move each later mention's bindings to the first, where only one earlier entity fits."""
    words = {e: index.keys[slice(*index.bounds(e))] for e in spec.entities}
    described: dict[Span, dict[int, str]] = {entity: {} for entity in spec.entities}
    for entity, attribute in spec.attributes:
        described[entity].update({i: index.keys[i] for i in range(*index.bounds(attribute))})
    looks = {entity: set(found.values()) for entity, found in described.items()}
    partners: dict[Span, set[Span]] = {entity: set() for entity in spec.entities}
    for subject, _, other in spec.relations:
        partners[subject].add(other)
        partners[other].add(subject)
    objects = {other for _, _, other in spec.relations}
    # With several people, "long hair, red hair" may be two heads of hair.
    people = [name[-1] for name in words.values() if name[-1] in _PEOPLE or name[-1][0].isdigit()]
    several = len(set(people)) > 1 or any(p in _CROWDS or p[0] in "23456" for p in people)
    several |= bool(BREAK.search(spec.prompt)) or sum(p[0] == "1" for p in people) > 1

    owner = {e: next((s.noun for s in spec.subjects if s.owns(e)), None) for e in spec.entities}
    first: dict[Span, Span] = {}
    earlier: list[Span] = []
    for entity in sorted(spec.entities):
        related = {first.get(partner, partner) for partner in partners[entity]}
        rivals = {e for e in earlier if len({owner[e], owner[entity]} - {None}) > 1}
        candidates = [e for e in earlier if e not in related and e not in rivals]
        name, at = words[entity], index.bounds(entity)[0] - 1
        if name[-1] in PRONOUNS:
            fitting = [e for e in candidates if _agrees(name[-1], words[e][-1])]
            candidates = [e for e in fitting if e not in objects][-1:] or fitting[-1:]
        else:
            while at in described[entity] or (at - 1 in described[entity] and at > 0):
                at -= 1
            lead = index.keys[at] if at >= 0 else ""
            is_new = (
                lead in _NEW or lead.isdigit() or (several and lead not in _KNOWN - POSSESSIVES)
            )
            same = [] if is_new else [e for e in candidates if words[e][-len(name) :] == name]
            candidates = [e for e in same if not _clash(looks[entity], looks[e])]
        first[entity] = candidates[0] if len(candidates) == 1 else entity
        if first[entity] == entity:
            earlier.append(entity)
        looks[first[entity]] |= looks[entity]
    relations = ((first[s], r, first[o]) for s, r, o in spec.relations)
    # An attribute said twice of one thing counts once.
    said = {(first[e], spec.text(a).lower()): a for e, a in sorted(spec.attributes, reverse=True)}
    return replace(
        spec,
        entities=frozenset(first.values()),
        attributes=frozenset((entity, span) for (entity, _), span in said.items()),
        relations=frozenset((s, r, o) for s, r, o in relations if s != o),
    )


def _clash(mine: set[str], theirs: set[str]) -> bool:
    return any(mine & kind and theirs & kind and not mine & kind <= theirs for kind in _RIVALS)


def _agrees(pronoun: str, noun: str) -> bool:
    plural = noun.endswith(("s", "men", "people", "children")) and not noun.endswith("ss")
    if noun in PRONOUNS:
        return noun == pronoun or (noun in PERSONAL and pronoun in ("him", "her", "them"))
    if pronoun in ("they", "them"):
        return plural or noun == "person"
    if pronoun == "it":
        return not plural and noun not in _PEOPLE
    return not plural and noun not in (FEMALE if pronoun in ("he", "him") else MALE)
