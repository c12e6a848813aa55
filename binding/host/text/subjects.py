"""A spec's subjects in a text encoder's terms."""

import re
from collections.abc import Sequence

from ...guidance.cast import Cast, Link, Member
from ...spec import Span, Spec, Subject
from ...spec.breaks import BREAK
from ...spec.directions import direction_of
from ...spec.words import word_keys
from ..types import Clip, Conditioning
from .tokens import Encoded, without_tags

_WEIGHTS = re.compile(r"(?<!\\)[()]|: ?[-+]?[\d.]+ ?(?=\))")
_EMPTIED = re.compile(r"(?<!\\)\(+\s*(?::[-+\d. ]*)?\)+")
_GAPS = re.compile(r"\s*,[\s,]*")
# Encoding once more per subject is for text encoders up to this size. Nearly all larger ones
# belong to models with joint attention, which have no use for it.
_SMALL_ENCODER = 1e9
# These name a subject, but attention to them does not find it.
_NO_NOUNS = frozenset("one other another first second third".split())
_PLAIN_OBJECT = 6  # words. A longer description is taken to have parts, even if none is listed.
# Any other relation may put one subject over, on or in the other.
_SIDE_BY_SIDE = frozenset(
    """next beside alongside near nearby facing opposite across side hands talking speaking
    chatting looking smiling staring greeting meeting chasing following dancing fighting arguing
    walking shaking""".split()
)


def locate_cast(encoders: list[Encoded], spec: Spec, subjects: Sequence[Subject]) -> Cast:
    def positions(*spans: Span) -> tuple[int, ...]:
        return tuple(sorted({p for span in spans for e in encoders for p in e.within(span)}))

    def number(entity: Span) -> int | None:
        return next((i for i, s in enumerate(subjects) if s.noun.overlaps(entity)), None)

    def member(subject: Subject) -> Member:
        name, words = spec.text(subject.noun), positions(*subject.words)
        noun = () if _NO_NOUNS.issuperset(word_keys(name)) else positions(subject.noun)
        length = sum(len(word_keys(spec.text(span))) for span in subject.words)
        has_parts = bool(subject.parts) or length > _PLAIN_OBJECT
        return Member(name, noun, words, subject.place, subject.box, has_parts)

    links = []
    for relation in sorted(spec.relations):
        first, second, way = number(relation[0]), number(relation[2]), direction_of(spec, relation)
        may_overlap = _SIDE_BY_SIDE.isdisjoint(word_keys(spec.text(relation[1])))
        if first is not None and second is not None and first != second and (way or may_overlap):
            links.append(Link(first, second, way))
    return Cast(tuple(map(member, subjects)), tuple(links))


def encode_apart(clip: Clip, spec: Spec, subjects: Sequence[Subject]) -> Conditioning:
    """Per subject: the prompt without the others. Scene words and weights stay."""
    size = sum(parameter.numel() for parameter in clip.cond_stage_model.parameters())
    if len(subjects) < 2 or size > _SMALL_ENCODER:
        return []

    def without_others(own: Subject) -> str:
        text = without_tags(spec.prompt)
        for start, end in sorted(
            (w for s in subjects if s is not own for w in s.words), reverse=True
        ):
            text = text[:start] + "".join(_WEIGHTS.findall(text, start, end)) + text[end:]
        return _GAPS.sub(", ", BREAK.sub(",", _EMPTIED.sub(_unmatched, text))).strip(", ")

    return [
        clip.encode_from_tokens_scheduled(clip.tokenize(without_others(own)))[0] for own in subjects
    ]


def _unmatched(emptied: re.Match[str]) -> str:
    surplus = emptied[0].count("(") - emptied[0].count(")")
    return "(" * surplus + ")" * -surplus


def is_parted_by_break(spec: Spec) -> bool:
    first, last = spec.subjects[0].noun, spec.subjects[-1].noun
    return bool(BREAK.search(spec.prompt, first.end, last.start))
