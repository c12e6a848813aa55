"""Finding the words of an LLM's answer in the prompt."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ..errors import BindingError
from ..spec import Span, Spec
from ..spec.words import WordIndex, word_keys
from .finish import without_style
from .lexicon import COUNTS, DETERMINERS, stem
from .owners import with_subjects
from .placing import SIDES, if_said
from .prompt import Token, span_of
from .reply import Answer, Thing, answers

_LEADS = DETERMINERS | COUNTS | {"is", "are", "was", "were"}
_LINKS = _LEADS | {"to", "of", "on", "in", "at", "with", "by", "and"}
_MAX_WORDS = 8  # of a name, attribute or relation
_NEAREST = 8  # occurrences of a repeated word that are weighed up

Range = tuple[int, int]  # of tokens


def read(prompt: str, sentences: list[list[Token]], reply: str) -> Spec:
    """The answer that fits the prompt best, with notes on what it has that the prompt has not."""
    tokens = [token for sentence in sentences for token in (*sentence, Token(",", None))]
    tokens = [token for token in tokens if token.span or token.text == ","]
    stems = [stem(token.text) for token in tokens]
    starts = defaultdict(list)
    for at, word in enumerate(stems):
        starts[word].append(at)
    specs = [_Matcher(tokens, stems, starts).spec(prompt, answer) for answer in answers(reply)]
    best = max(specs, key=lambda spec: (bool(spec.entities), -len(spec.notes)))
    if not best.entities and best.notes:
        raise BindingError(
            f"The reply names no object of this prompt. {' '.join(best.notes[:3])} Connect the "
            "text from the same LLM Prompt, or try a larger model."
        )
    return best


class _Matcher:
    def __init__(self, tokens: list[Token], stems: list[str], starts: dict[str, list[int]]) -> None:
        self._tokens, self._stems, self._starts = tokens, stems, starts
        self._entities: list[Range] = []
        self._notes: list[str] = []

    def spec(self, prompt: str, answer: Answer) -> Spec:
        # Objects with attributes choose among repeats of their noun first.
        ordered = sorted(answer.things, key=lambda thing: not thing.looks)
        placed = {thing: at for thing in ordered if (at := self._entity(thing.name, thing.looks))}
        triples = [found for entry in answer.relations if (found := self._relation(*entry))]
        pairs = [(e, self._attribute(e, look)) for t, e in placed.items() for look in t.looks]
        spec = Spec(
            prompt,
            frozenset(map(self._span, self._entities)),
            frozenset((self._span(e), self._span(a)) for e, a in pairs if a),
            frozenset((self._span(s), self._span(r), self._span(o)) for s, r, o in triples),
            notes=tuple(dict.fromkeys([*answer.notes, *self._notes])),
        )
        spans = {thing: self._span(at) for thing, at in placed.items()}
        return _with_owners(without_style(spec, WordIndex(prompt)), spans)

    def _entity(self, name: str, looks: list[str]) -> Range | None:
        """The free occurrence of a noun that lies nearest to its attributes."""
        places = self._name(name, {stem(word) for look in looks for word in word_keys(look)})
        free = [place for place in places if self._is_free(place)]
        if not free:  # listed twice, said once
            return next(iter(self._touched(places)), None)
        near = [found for look in looks if (found := self._find(look))]
        place = min(
            free[: 4 * _NEAREST], key=lambda p: sum(self._gap(_nearest(a, p)[0], p) for a in near)
        )
        self._entities.append(place)
        return place

    def _attribute(self, entity: Range, look: str) -> Range | None:
        if set(word_keys(look)) <= COUNTS or look.isdigit():
            return None
        places = [place for place in self._find(look, note=True) if not _overlap(place, entity)]
        return min(_nearest(places, entity), key=lambda p: self._gap(p, entity), default=None)

    def _relation(self, first: str, words: str, second: str) -> tuple[Range, Range, Range] | None:
        ends = [self._mentions(first), self._mentions(second)]
        # "left" gives no direction without the "of" that follows it in the prompt.
        places = [(a, b + (self._stems[b] == "of")) for a, b in self._find(words, note=True)]
        triples = (
            (subject, place, other)
            for place in [place for place in places[: 4 * _NEAREST] if self._is_free(place)]
            for subject, other in product(*(_nearest(end, place) for end in ends))
            if subject != other
        )
        best = min(triples, key=lambda t: self._gap(*t[:2]) + self._gap(*t[1:]), default=None)
        if best is None and places and all(ends):
            self._note(f"{first} > {words} > {second}")
        return best

    def _mentions(self, name: str) -> list[Range]:
        """The entities that a relation's end may mean. One that was not listed is added."""
        return self._touched(self._name(name, set())) or [*filter(None, [self._entity(name, [])])]

    def _name(self, name: str, looks: set[str]) -> list[Range]:
        """A name less its attributes, or else the longest end of it that the prompt has."""
        words = [stem(word) for word in _content(name)]
        while len(words) > 1 and words[0] in looks:
            del words[0]
        found = next(filter(None, (self._places(words[at:]) for at in range(len(words)))), [])
        if not found:
            self._note(name)
        return found

    def _find(self, text: str, note: bool = False) -> list[Range]:
        """Some words, or else their longest stretch that keeps the first word of substance."""
        words = _content(text)
        key = next((at for at, word in enumerate(words) if word not in _LINKS), None)
        stretches = [words] if key is None else sorted(_around(words, key), key=len, reverse=True)
        found = next(filter(None, (self._places([*map(stem, s)]) for s in stretches)), [])
        if note and not found:
            self._note(text)
        return found

    def _places(self, stems: list[str]) -> list[Range]:
        starts = self._starts.get(stems[0], []) if stems else []
        return [
            (at, at + len(stems)) for at in starts if self._stems[at : at + len(stems)] == stems
        ]

    def _gap(self, first: Range, second: Range) -> float:
        """The words between two ranges that usually come in this order. A comma counts more."""
        low, high = sorted([first, second])
        commas = self._stems[low[1] : high[0]].count(",")
        return high[0] - low[1] + 2 * commas + 1.5 * (first > second)

    def _is_free(self, place: Range) -> bool:
        return not self._touched([place])

    def _touched(self, places: list[Range]) -> list[Range]:
        covered = {at for place in places for at in range(*place)}
        return [entity for entity in self._entities if not covered.isdisjoint(range(*entity))]

    def _span(self, place: Range) -> Span:
        return span_of(self._tokens[slice(*place)])

    def _note(self, text: str) -> None:
        self._notes.append(f'The reply has "{text[:60]}", which is not in the prompt.')


def _with_owners(spec: Spec, spans: dict[Thing, Span]) -> Spec:
    """The owners and places that the answer gives count before those that relations suggest."""
    told = {
        span: spans.get(thing.owner) if thing.owner else None
        for thing, span in spans.items()
        if thing.owner or thing.is_scenery
    }
    places = {span: if_said(SIDES.get(thing.place), spec.prompt) for thing, span in spans.items()}
    spec = with_subjects(spec, told)
    subjects = (replace(s, place=places.get(s.noun) or s.place) for s in spec.subjects)
    return replace(spec, subjects=tuple(subjects))


def _content(text: str) -> list[str]:
    words = word_keys(text)[-_MAX_WORDS:]
    while len(words) > 1 and words[0] in _LEADS:
        del words[0]
    return words


def _around(words: list[str], key: int) -> Iterator[list[str]]:
    return (words[a:b] for a in range(key + 1) for b in range(key + 1, len(words) + 1))


def _nearest(places: list[Range], to: Range) -> list[Range]:
    return sorted(places, key=lambda place: abs(place[1] - to[0]))[:_NEAREST]


def _overlap(a: Range, b: Range) -> bool:
    return a[0] < b[1] and b[0] < a[1]
