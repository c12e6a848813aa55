"""FACTUAL's scene graphs, aligned to the words of their captions."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from ...binding.extract.lexicon import AMOUNTS, COUNTS, DETERMINERS, PRONOUNS, stem
from ...binding.extract.prompt import sentences, span_of
from ...binding.spec import Span, Spec
from ...binding.spec.edits import set_entity
from ...binding.spec.words import word_keys

Range = tuple[int, int]  # of tokens

_FILLERS = set("is are was were be being been that which who and there while as also can".split())
_LEADS = DETERMINERS | COUNTS | PRONOUNS | {"very", "other", "all"}
_PERSONS = {"guy", "someone", "somebody", "player", "kid"}


class _UnalignedError(Exception):
    """The graph names something that the caption does not say."""


def read(path: Path) -> Iterator[Spec]:
    """The rows of a FACTUAL file whose graph can be found in the caption."""
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            graph = [
                [p.strip() for p in t.split(",")]
                for t in re.findall(r"\(([^()]*)\)", row["scene_graph"])
            ]
            try:
                yield _Alignment(row["caption"]).spec(graph)
            except _UnalignedError:
                continue


def with_whole_names(spec: Spec, names: set[str]) -> Spec:
    """FACTUAL makes two things of "tree branch", and an attribute of "tennis" in "tennis racket".

    A picture has one thing in each case. `names` lists those of the second kind.
    """

    def touch(first: Span, second: Span) -> bool:
        return first < second and spec.prompt[first.end : second.start] == " "

    parts = [(a, e) for a in spec.entities for e in spec.entities if touch(a, e)]
    parts += [
        (a, e)
        for e, a in spec.attributes
        if touch(a, e) and spec.text(Span(a.start, e.end)) in names
    ]
    for first, second in sorted(parts):
        whole = Span(min(e.start for e in (first, *spec.entities) if e.overlaps(first)), second.end)
        spec = set_entity(spec, whole)
    return spec


class _Alignment:
    def __init__(self, caption: str) -> None:
        self._caption = caption
        self._tokens = [token for sentence in sentences(caption) for token in sentence]
        self._texts = [token.text for token in self._tokens]
        self._taken: set[int] = set()

    def spec(self, graph: list[list[str]]) -> Spec:
        looks = [(t[0], t[2]) for t in graph if len(t) == 3 and t[1] == "is"]
        links = [t for t in graph if len(t) == 3 and t[1] != "is"]
        names = {t[0] for t in graph} | {t[2] for t in links}
        entities = {name: self._take(name) for name in sorted(names, key=lambda n: (-len(n), n))}
        looks = [(e, a) for e, a in looks if not a.isdigit() and not AMOUNTS & set(a.split())]
        places: dict[str, Range] = {}
        attributes = set()
        for name, look in sorted(looks, key=lambda pair: -len(pair[1])):
            try:
                places[look] = self._take(look, near=entities[name][0])
            except _UnalignedError:
                if look not in places:
                    raise
            attributes.add((self._span(entities[name]), self._span(places[look])))
        relations = set()
        gaps = list(self._gaps())
        for first, predicate, second in links:
            subject, other = entities[first], entities[second]
            if subject[1] == other[0] or other[1] == subject[0]:
                continue  # "tree branch": no words say how they are related
            words = self._words(gaps, subject, predicate, other)
            if other < words < subject:  # the graph turned "covered in" or "of" round
                subject, other = other, subject
            relations.add((self._span(subject), self._span(words), self._span(other)))
        spans = frozenset(map(self._span, entities.values()))
        return Spec(self._caption, spans, frozenset(attributes), frozenset(relations))

    def _take(self, text: str, near: int | None = None) -> Range:
        """Claim the free tokens that spell `text`. Only an attribute may occur more than once."""
        stems = [stem(word) for word in word_keys(text)]
        words = [(i, stem(t.text)) for i, t in enumerate(self._tokens) if t.span]
        found = [
            (words[at][0], words[at + len(stems) - 1][0] + 1)
            for at in range(len(words) - len(stems) + 1)
            if stems and [own for _, own in words[at : at + len(stems)]] == stems
        ]
        if not found and text == "person":
            found = [(i, i + 1) for i, word in enumerate(self._texts) if word in _PERSONS]
        found = [place for place in found if self._taken.isdisjoint(range(*place))]
        if near is None:  # "haired" and "lining" are not the things "hair" and "line"
            is_verb = re.compile("...(ed|ing)$").search
            found = [p for p in found if is_verb(text) or not is_verb(self._texts[p[1] - 1])]
        if not found or (near is None and len(found) > 1):
            raise _UnalignedError
        place = min(found, key=lambda p: abs(p[1] - (near or 0)))
        self._taken.update(range(*place))
        return place

    def _gaps(self) -> Iterator[Range]:
        """Each run of unclaimed words, less the articles and auxiliaries at its ends."""
        start = 0
        for stop in range(len(self._tokens) + 1):
            at_end = stop == len(self._tokens)
            if (
                at_end
                or stop in self._taken
                or not self._tokens[stop].span
                or self._texts[stop] == "and"
            ):
                first, last = start, stop
                while first < last and self._texts[first] in _FILLERS | _LEADS:
                    first += 1
                while first < last and self._is_lead(last - 1):
                    last -= 1
                if 0 < last - first <= 6:
                    yield first, last
                start = stop + 1

    def _is_lead(self, at: int) -> bool:
        word = self._texts[at]
        amount = word in AMOUNTS or (word == "of" and self._texts[at - 1] in AMOUNTS)
        return amount or word.isdigit() or word in _LEADS | _FILLERS

    def _words(self, gaps: list[Range], subject: Range, predicate: str, other: Range) -> Range:
        wanted = {stem(word) for word in predicate.split()}
        if predicate == "have":
            wanted |= {"with", "of", "'s"}
        low, high = sorted([subject, other])

        def score(gap: Range) -> tuple[bool, bool, int, int]:
            shared = len(wanted & {stem(word) for word in self._texts[slice(*gap)]})
            return shared > 0, low < gap < high, shared, -abs(high[0] - gap[1])

        best = max(gaps, key=score, default=None)
        alone = sum(low < gap < high for gap in gaps) == 1
        if best is None or not (score(best)[0] or alone):
            raise _UnalignedError
        return best

    def _span(self, place: Range) -> Span:
        return span_of(self._tokens[slice(*place)])
