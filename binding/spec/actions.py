"""What a click in the editor does: a change to the spec, written down as lines of edits."""

from dataclasses import replace
from typing import Literal

from ..errors import BindingError
from .edits import apply_edits, set_entity
from .model import Span, Spec
from .text import reference
from .words import WordIndex

Verb = Literal["entity", "attach", "link", "reverse", "remove", "phrase"]

_ARGUMENTS = {"attach": 2, "link": 3}
_LINES_RECONSIDERED = 20


def act(base: Spec, edits: str, verb: Verb, places: list[tuple[int, int]]) -> str:
    """The edits after an action on ranges of words. The user's other lines stay as they are."""
    index = WordIndex(base.prompt)
    in_prompt = all(0 <= first < stop <= len(index.keys) for first, stop in places)
    if len(places) != _ARGUMENTS.get(verb, 1) or not in_prompt:
        raise BindingError("Those words are no longer in the prompt. Select them again.")
    current = apply_edits(base, edits)
    wanted = _changed(current, verb, [index.span(*place) for place in places])
    lines, missing = edits.splitlines(), _difference(current, wanted, index)
    # Taking an earlier line out is tidier than adding its opposite.
    for number in reversed(range(len(lines))[-_LINES_RECONSIDERED:]):
        fewer = lines[:number] + lines[number + 1 :]
        rest = _difference(apply_edits(base, "\n".join(fewer)), wanted, index)
        if set(rest) < set(missing):
            lines, missing = fewer, rest
    return "\n".join(lines + missing)


def _changed(spec: Spec, verb: Verb, spans: list[Span]) -> Spec:
    """The first span is the selection; any others are entities."""
    words, *ends = spans
    touched = {relation for relation in spec.relations if relation[1].overlaps(words)}
    freed = replace(
        spec,
        attributes=frozenset(pair for pair in spec.attributes if not pair[1].overlaps(words)),
        relations=spec.relations - touched,
    )
    if verb == "phrase":
        return replace(spec, phrases=spec.phrases ^ {words})
    if verb == "reverse":
        return replace(spec, relations=freed.relations | {(o, r, s) for s, r, o in touched})
    if verb == "entity":
        return set_entity(freed, words)
    freed = freed.only(entity for entity in spec.entities if not entity.overlaps(words))
    if not freed.entities.issuperset(ends) or len(set(ends)) < len(ends):
        raise BindingError("Choose an entity outside the selection, and each one only once.")
    if verb == "attach":
        return replace(freed, attributes=freed.attributes | {(ends[0], words)})
    if verb == "link":
        return replace(freed, relations=freed.relations | {(ends[0], words, ends[1])})
    return freed


def _difference(spec: Spec, wanted: Spec, index: WordIndex) -> list[str]:
    """Lines that turn one spec into another."""

    def name(span: Span) -> str:
        return reference(index, span)

    def bindings(have: Spec, lack: Spec) -> list[str]:
        return [
            *(f"{name(e)}: {name(a)}" for e, a in sorted(have.attributes - lack.attributes)),
            *(" > ".join(map(name, r)) for r in sorted(have.relations - lack.relations)),
            *(f"[{name(phrase)}]" for phrase in sorted(have.phrases - lack.phrases)),
        ]

    added = sorted(wanted.entities - spec.entities)
    gone = sorted(e for e in spec.entities - wanted.entities if not any(map(e.overlaps, added)))
    spec = spec.only(spec.entities.difference(gone))
    for entity in added:
        spec = set_entity(spec, entity)
    return [
        *(f"- {name(entity)}" for entity in gone),
        *map(name, added),
        *(f"- {line}" for line in bindings(spec, wanted)),
        *bindings(wanted, spec),
    ]
