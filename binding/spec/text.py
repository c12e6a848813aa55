"""Writing a spec's text form (docs/spec.md)."""

import re
from bisect import bisect
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial

from .directions import direction_of
from .grammar import DIRECTIONS, SIGNS
from .model import Span, Spec
from .words import WordIndex, word_keys

_PLAIN = re.compile(r"[^\"\u201c\u201d:>@()\[\]\\]*")


def to_text(spec: Spec) -> str:
    """Entities with their attributes, relations, phrases, subjects, then notes as comments."""
    name = cache(partial(reference, WordIndex(spec.prompt)))
    attributes: dict[Span, list[str]] = {entity: [] for entity in sorted(spec.entities)}
    for entity, attribute in sorted(spec.attributes):
        attributes[entity].append(name(attribute))
    lines = [f"{name(e)}: {', '.join(a)}" if a else name(e) for e, a in attributes.items()]
    lines += [" > ".join(map(name, relation)) for relation in sorted(spec.relations)]
    lines += [f"[{name(phrase)}]" for phrase in sorted(spec.phrases)]
    lines += subject_lines(spec, name)
    lines += [f"# {' '.join(note.split())}" for note in spec.notes]
    return "\n".join(lines)


def subject_lines(spec: Spec, name: Callable[[Span], str]) -> Iterator[str]:
    for subject in spec.subjects:
        values = {
            "subject": ", ".join(map(name, sorted(subject.words))),
            "parts": ", ".join(map(name, sorted(subject.parts))),
            "place": subject.place,
            "box": subject.box and ", ".join(f"{edge:g}" for edge in subject.box),
            "count": subject.count > 1 and subject.count,
        }
        yield from (f"[{key}] {name(subject.noun)}: {v}" for key, v in values.items() if v)
    stored, words = dict(spec.directions), {way: word for word, way in DIRECTIONS.items()}
    for relation in sorted(spec.relations):
        way = direction_of(spec, relation)
        if relation in stored or (way and spec.subjects):
            yield f"[direction] {' > '.join(map(name, relation))}: {words[way]}"


def reference(index: WordIndex, span: Span) -> str:
    """A span's words, with enough of the words around them to tell it from any repeat.

    Where the words around it repeat too, its number among the repeats tells it.
    """
    first, stop = index.bounds(span)
    words = _spell(index, first, stop)
    name = f'"{words}"' if "," in words.translate(SIGNS) else words
    if index.is_unique(first, stop):
        return name
    repeats = _repeats(index, tuple(index.keys[first:stop]))
    window = next((w for w in _windows(first, stop, len(index.keys)) if index.is_unique(*w)), None)
    if window is None:
        return f"{name}@[{bisect(repeats, first)}]"
    low, high = window
    if bisect(repeats, high - (stop - first)) - bisect(repeats, low - 1) == 1:
        return f'{name}@"{_spell(index, low, high)}"'
    marked = f"{_spell(index, low, first)} [{words}] {_spell(index, stop, high)}"
    return f'{name}@"{marked.strip()}"'


@lru_cache(maxsize=32)
def _repeats(index: WordIndex, keys: tuple[str, ...]) -> list[int]:
    return list(index.find(keys))


def _windows(first: int, stop: int, count: int) -> Iterator[tuple[int, int]]:
    """Ever wider stretches around some words."""
    for reach in (1, 2, 4, 8, 16):
        low, high = max(first - reach, 0), min(stop + reach, count)
        yield from ((low, stop), (first, high), (low, high))


def _spell(index: WordIndex, first: int, stop: int) -> str:
    """The prompt's own text if the grammar can hold it, else its words alone."""
    if first == stop:
        return ""
    text = " ".join(index.prompt[slice(*index.span(first, stop))].split())
    if _PLAIN.fullmatch(text.translate(SIGNS)) and word_keys(text) == index.keys[first:stop]:
        return text
    return " ".join(index.prompt[start:end] for start, end in index.spans[first:stop])
