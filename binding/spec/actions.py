"""What a click in the editor does: a change to the spec, written down as lines of edits."""

import re
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal, get_args

from ..errors import BindingError
from .anchors import clause_starts, one_line
from .edits import outcome, set_entity
from .grammar import Kind
from .locating import Locator
from .model import Box, Place, Span, Spec
from .pinned import Line, read_lines, write_lines
from .text import spell_line
from .words import BLOCK_END, WordIndex

SubjectVerb = Literal["give", "subject", "scene", "place"]
BindingVerb = Literal["entity", "attach", "share", "link", "reverse", "remove", "phrase"]
Verb = SubjectVerb | BindingVerb | Literal["forget"]

# How many ranges of words a verb takes: the selection, then subjects' nouns or entities.
_RANGES = {"forget": [0], "give": [2], "attach": [2], "share": [2], "link": [3]}
_RANGES |= {"reverse": [1, 3], "remove": [1, 2, 3]}
_NOUN_WORDS = 4


def act(
    base: Spec,
    edits: str,
    verb: Verb,
    places: list[tuple[int, int]],
    value: Place | Box | None = None,
) -> str:
    """The edits after an action on ranges of words. The user's typed lines stay as they are."""
    locator = Locator(base)
    index, prompt = locator.index, one_line(base.prompt)
    in_prompt = all(0 <= first < stop <= len(index.keys) for first, stop in places)
    if len(places) not in _RANGES.get(verb, [1]) or not in_prompt:
        raise BindingError("Those words are no longer in the prompt. Select them again.")
    lines = read_lines(locator, edits)
    if verb == "forget":
        return write_lines([line for line in lines if line.kind or not line.prompt])

    def read(lines: list[Line]) -> Spec:
        return outcome(locator, write_lines(lines)).spec

    spans = [index.span(*place) for place in places]
    current, is_binding = read(lines), verb in get_args(BindingVerb)

    def done(kept: list[Line], spec: Spec) -> list[Line]:
        if is_binding:
            added = _difference(spec, _changed(current, verb, spans), index)
        else:
            added = [*_for_subjects(spec, index, verb, spans, value)]
        return kept + [Line(text, prompt) for text in added]

    def is_outdated(line: Line) -> bool:
        kinds = (
            ("place", "box") if verb == "place" else get_args(Kind) if is_binding else ["subject"]
        )
        moved = line.spans[:2][-1:]
        return line.kind in kinds and any(map(spans[0].overlaps, moved))

    # Taking earlier lines about these words out is tidier than adding their opposites.
    plain, fewer = done(lines, current), [line for line in lines if not is_outdated(line)]
    if fewer != lines:
        with suppress(BindingError):
            tidy = done(fewer, read(fewer))
            if _meaning(read(tidy), index, is_binding) == _meaning(read(plain), index, is_binding):
                return write_lines(tidy)
    return write_lines(plain)


def _meaning(spec: Spec, index: WordIndex, with_bindings: bool) -> object:
    subjects = [(s.noun, index.numbers(s.words), s.box or s.place) for s in spec.subjects]
    return subjects, len(spec.notes), with_bindings and replace(spec, subjects=())


def _for_subjects(
    spec: Spec, index: WordIndex, verb: Verb, spans: list[Span], value: Place | Box | None
) -> Iterator[str]:
    """The first span is the selection, and the last a subject's noun if the verb needs one."""
    line = partial(spell_line, index)
    selected, owner = index.numbers(spans[:1]), None
    if verb in ("give", "place"):
        owner = next((s for s in spec.subjects if s.noun == spans[-1]), None)
        if owner is None:
            raise BindingError(f'"{spec.text(spans[-1])}" is no longer a subject.')
    if owner and verb == "place":
        place, box = (None, value) if isinstance(value, Box) else (value, None)
        if box != owner.box:
            yield line("box", [owner.noun], box, remove=not box)
        if place != owner.place and not box:
            yield line("place", [owner.noun], place, remove=not place)
    elif owner:
        pieces = _pieces(index, selected, unless_within=index.numbers(owner.words))
        yield from (line("subject", [owner.noun, piece]) for piece in pieces)
    elif verb == "scene":
        for subject in spec.subjects:
            if index.numbers([subject.noun]) <= selected:
                yield line("subject", [subject.noun], remove=True)
                continue
            for piece in _pieces(index, selected & index.numbers(subject.words)):
                yield line("subject", [subject.noun, piece], remove=True)
    else:
        pieces = _pieces(index, selected)
        noun = _noun_among(spec, index, pieces)
        yield from (line("subject", [noun, piece][: 1 + (piece != noun)]) for piece in pieces)


def _pieces(index: WordIndex, words: set[int], unless_within: Set[int] = frozenset()) -> list[Span]:
    """Some words, tag by tag, so that each keeps its correction when the others change."""
    starts, runs = clause_starts(index), list[list[int]]()
    for at in sorted(words):
        if starts[at] or at - 1 not in words:
            runs.append([])
        runs[-1].append(at)
    spans = (index.span(run[0], run[-1] + 1) for run in runs if not unless_within >= {*run})
    return [span for span in spans if not re.fullmatch(BLOCK_END, index.prompt[slice(*span)])]


def _noun_among(spec: Spec, index: WordIndex, pieces: list[Span]) -> Span:
    """The name for a new subject: its first entity, or else its first words."""
    if taken := [s.noun for s in spec.subjects if any(map(s.noun.overlaps, pieces))]:
        raise BindingError(f'"{spec.text(taken[0])}" is a subject already. Select other words.')
    if not pieces:
        raise BindingError("Select the words that describe the new subject.")
    first, stop = index.bounds(pieces[0])
    inside = (e for e in spec.entities if index.numbers([e]) <= index.numbers(pieces))
    return min(inside, default=index.span(first, min(stop, first + _NOUN_WORDS)))


def _changed(spec: Spec, verb: Verb, spans: list[Span]) -> Spec:
    """The first span is the selection. Any others are entities, or words that become ones."""
    words, *ends = spans
    ends = [max((e for e in spec.entities if e.overlaps(end)), default=end) for end in ends]
    if any(map(words.overlaps, ends)) or len(set(ends)) < len(ends):
        raise BindingError("Choose a word outside the selection, and each one only once.")
    looks = {pair for pair in spec.attributes if pair[1].overlaps(words)}
    links = {relation for relation in spec.relations if relation[1].overlaps(words)}
    if ends and verb in ("reverse", "remove"):  # one binding of these words
        looks = {pair for pair in looks if [pair[0]] == ends}
        links = {relation for relation in links if [*relation[::2]] == ends}
    freed = replace(spec, attributes=spec.attributes - looks, relations=spec.relations - links)
    if verb == "phrase":
        return replace(spec, phrases=spec.phrases ^ {words})
    if verb == "reverse":
        return replace(spec, relations=freed.relations | {(o, r, s) for s, r, o in links})
    if verb == "entity":
        return set_entity(freed, words)
    if verb == "share":
        freed = spec
    if verb == "link":
        freed = replace(freed, relations=spec.relations)
    freed = freed.only([*(e for e in spec.entities if not e.overlaps(words)), *ends])
    if verb == "link":
        return replace(freed, relations=freed.relations | {(ends[0], words, ends[1])})
    if verb == "remove":
        return freed
    return replace(freed, attributes=freed.attributes | {(ends[0], words)})


def _difference(spec: Spec, wanted: Spec, index: WordIndex) -> list[str]:
    """Lines that turn one spec's entities and bindings into another's."""
    line = partial(spell_line, index)
    added = sorted(wanted.entities - spec.entities)
    gone = sorted(e for e in spec.entities - wanted.entities if not any(map(e.overlaps, added)))
    spec = spec.only(spec.entities.difference(gone))
    for entity in added:
        spec = set_entity(spec, entity)

    def lines(have: Spec, lack: Spec, remove: bool) -> Iterator[str]:
        looks = have.attributes - lack.attributes
        if not remove:  # with the other things that the same words describe
            looks = frozenset(p for p in have.attributes if any(p[1].overlaps(a) for _, a in looks))
        groups: dict[Kind, Iterable[tuple[Span, ...]]] = {
            "attribute": looks,
            "relation": have.relations - lack.relations,
            "phrase": zip(have.phrases - lack.phrases),
        }
        for kind, group in groups.items():
            yield from (line(kind, spans, remove=remove) for spans in sorted(group))

    return [
        *(line("entity", [entity], remove=True) for entity in gone),
        *(line("entity", [entity]) for entity in added),
        *lines(spec, wanted, remove=True),
        *lines(wanted, spec, remove=False),
    ]
