"""Relations between subjects that are not written as "A left of B", and that parsers miss."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..spec import Span, Spec
from ..spec.model import Relation
from .prompt import STOPS

_SIDE = r"(?:left|right)(?:[ -]hand)?(?: side)?"
_OPENS = r"(?:^|(?<=[.,;:\n])|(?<=\band)|(?<=\bwhile)) ?(?:just |directly )?"  # a clause
# To the left of A is B.
_FRONTED = re.compile(
    rf"{_OPENS}(?P<words>(?:to|on) the {_SIDE} of|above|below|beneath|under(?:neath)?|on top of) "
    r"(?P<pronoun>(?:it|him|her|them)(?=,| (?:is|are|[a-z]+s)\b))?",
    re.IGNORECASE,
)
# A with B to its left. A sits here, and to its left is B.
_POSSESSIVE = re.compile(
    rf"(?P<opens>{_OPENS})?\b(?P<words>(?:to|on) (?:its|his|her|their) {_SIDE})"
    r"(?=[,.;]|$| (?:and|is|are|an?|stands?|sits?|lies?)\b)",
    re.IGNORECASE,
)
# In Chinese: A is at B's left side.
_CHINESE = re.compile("(?<=[\u3400-\u9fff])[\u5de6\u53f3\u4e0a\u4e0b][\u8fb9\u4fa7\u9762\u65b9]")
_AT = re.compile("[\u5728\u4e8e]")
_NEAR = 30  # characters between a subject and the words that place it


def with_sides(spec: Spec) -> Spec:
    mentions = _Mentions(spec)
    for first, words, second in (*mentions.fronted(), *mentions.possessive(), *mentions.chinese()):
        if first == second or any(words.overlaps(s.noun) for s in spec.subjects):
            continue
        spec = spec.only(e for e in spec.entities if not e.overlaps(words))
        kept = (
            r
            for r in spec.relations
            if not r[1].overlaps(words) and {r[0], r[2]} != {first, second}
        )
        spec = replace(
            spec,
            attributes=frozenset(pair for pair in spec.attributes if not pair[1].overlaps(words)),
            relations=frozenset([*kept, (first, words, second)]),
            subjects=tuple(replace(s, parts=s.parts & spec.entities) for s in spec.subjects),
        )
    return spec


class _Mention(NamedTuple):
    words: Span
    noun: Span  # of its subject


class _Mentions:
    def __init__(self, spec: Spec) -> None:
        self._prompt = spec.prompt
        known = (subject for subject in spec.subjects if subject.noun in spec.entities)
        self._all = sorted(_Mention(span, s.noun) for s in known for span in s.words)

    def fronted(self) -> Iterator[Relation]:
        for match in _FRONTED.finditer(self._prompt):
            base = self._before(match.start()) if match["pronoun"] else self._after(match.end())
            if base and base.words.start <= match.end():
                placed = self._after(max(match.end(), base.words.end), but=base)
                if placed:
                    yield placed.noun, Span(*match.span("words")), base.noun

    def possessive(self) -> Iterator[Relation]:
        for match in _POSSESSIVE.finditer(self._prompt):
            at = match.start("words")
            placed = self._before(at) if match["opens"] is None else self._after(match.end())
            if not placed or at - placed.words.end >= _NEAR:
                continue
            # "Its" is the subject that the sentence starts with, or else the last one spoken of.
            sentence = max(self._prompt.rfind(stop, 0, at) for stop in ".\n")
            opener = next(m for m in self._all if m.words.end > sentence or m is placed)
            base = self._before(at, but=placed) if opener.noun == placed.noun else opener
            if base:
                yield placed.noun, Span(*match.span("words")), base.noun

    def chinese(self) -> Iterator[Relation]:
        for match in _CHINESE.finditer(self._prompt):
            base = self._before(match.start())
            if base and match.start() - base.words.end < 2:
                placed = self._before(base.words.start, but=base)
                if placed and _AT.search(self._prompt, placed.words.end - 1, base.words.start + 1):
                    yield placed.noun, Span(*match.span()), base.noun

    def _others(self, but: _Mention | None) -> list[_Mention]:
        return [mention for mention in self._all if not but or mention.noun != but.noun]

    def _before(self, at: int, but: _Mention | None = None) -> _Mention | None:
        return next((m for m in reversed(self._others(but)) if m.words.start < at), None)

    def _after(self, at: int, but: _Mention | None = None) -> _Mention | None:
        """The next mention that goes on past `at`, if it is near and in the same sentence."""
        found = next((m for m in self._others(but) if m.words.end > at), None)
        if found and found.words.start - at < _NEAR:
            return None if STOPS.search(self._prompt, at, found.words.start) else found
        return None
