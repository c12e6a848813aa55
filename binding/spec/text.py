"""Writing a spec's text form (docs/spec.md)."""

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import get_args

from .directions import direction_of
from .grammar import DIRECTIONS, SIGNS, Kind, Label, Value
from .model import Box, Span, Spec
from .words import WordIndex, word_keys

_PLAIN = re.compile(r"[^\"\u201c\u201d:>@()\[\]\\]*")


def to_text(spec: Spec) -> str:
    """Entities with their attributes, relations, phrases, subjects, then notes as comments."""
    line = partial(spell_line, WordIndex(spec.prompt))
    attributes: dict[Span, list[Span]] = {entity: [] for entity in sorted(spec.entities)}
    for entity, attribute in sorted(spec.attributes):
        attributes[entity].append(attribute)
    lines = [line("attribute", [entity, *words]) for entity, words in attributes.items()]
    lines += [line("relation", relation) for relation in sorted(spec.relations)]
    lines += [line("phrase", [phrase]) for phrase in sorted(spec.phrases)]
    for s in spec.subjects:
        lines += [line("subject", [s.noun, *sorted(s.words)])]
        lines += [line("parts", [s.noun, *sorted(s.parts)])] if s.parts else []
        values: dict[Label, Value] = {"place": s.place, "box": s.box, "count": s.count}
        lines += [line(key, [s.noun], v) for key, v in values.items() if v not in (None, 1)]
    stored = dict(spec.directions)
    for relation in sorted(spec.relations):
        way = direction_of(spec, relation)
        if relation in stored or (way and spec.subjects):
            lines.append(line("direction", relation, way))
    lines += [f"# {' '.join(note.split())}" for note in spec.notes]
    return "\n".join(lines)


def spell_line(
    index: WordIndex,
    kind: Kind | Label,
    spans: Sequence[Span],
    value: Value = None,
    remove: bool = False,
) -> str:
    """One statement, as `grammar.parse` reads it."""
    first, *rest = names = [reference(index, span) for span in spans]
    text = f"{first}: {', '.join(rest)}" if rest else first
    if kind in ("relation", "direction"):
        text = " > ".join(names)
    if kind in ("place", "box", "count", "direction") and not remove:
        text += f": {_spell_value(kind, value)}"
    if kind in get_args(Label):
        text = f"[{kind}] {text}"
    return "- " * remove + (f"[{text}]" if kind == "phrase" else text)


def _spell_value(kind: str, value: Value) -> str:
    if isinstance(value, Box):
        return ", ".join(f"{edge:g}" for edge in value)
    if kind == "direction":
        return next(word for word, way in DIRECTIONS.items() if way == value)
    return str(value)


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
