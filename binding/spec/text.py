"""Writing a spec's text form (docs/spec.md)."""

import re
from collections.abc import Iterator
from functools import cache, partial

from .model import Span, Spec
from .words import WordIndex, word_keys

_PLAIN = re.compile(r"[^\"\u201c\u201d:>@()\[\]\\]*")


def to_text(spec: Spec) -> str:
    """Entities with their attributes, relations, phrases, then notes as comments."""
    name = cache(partial(reference, WordIndex(spec.prompt)))
    attributes: dict[Span, list[str]] = {entity: [] for entity in sorted(spec.entities)}
    for entity, attribute in sorted(spec.attributes):
        attributes[entity].append(name(attribute))
    lines = [f"{name(e)}: {', '.join(a)}" if a else name(e) for e, a in attributes.items()]
    lines += [" > ".join(map(name, relation)) for relation in sorted(spec.relations)]
    lines += [f"[{name(phrase)}]" for phrase in sorted(spec.phrases)]
    lines += [f"# {' '.join(note.split())}" for note in spec.notes]
    return "\n".join(lines)


def reference(index: WordIndex, span: Span) -> str:
    """A span's words, with enough of the words around them to tell it from any repeat."""
    first, stop = index.bounds(span)
    words = _spell(index, first, stop)
    name = f'"{words}"' if "," in words else words
    if index.is_unique(first, stop):
        return name
    low, high = next(w for w in _windows(first, stop, len(index.keys)) if index.is_unique(*w))
    if sum(low <= at <= high - (stop - first) for at in index.find(index.keys[first:stop])) == 1:
        return f'{name}@"{_spell(index, low, high)}"'
    marked = f"{_spell(index, low, first)} [{words}] {_spell(index, stop, high)}"
    return f'{name}@"{marked.strip()}"'


def _windows(first: int, stop: int, count: int) -> Iterator[tuple[int, int]]:
    """Ever wider stretches around some words. The whole prompt, which is unique, comes in time."""
    reach = 1
    while True:
        low, high = max(first - reach, 0), min(stop + reach, count)
        yield from ((low, stop), (first, high), (low, high))
        reach *= 2


def _spell(index: WordIndex, first: int, stop: int) -> str:
    """The prompt's own text if the grammar can hold it, else its words alone."""
    if first == stop:
        return ""
    text = " ".join(index.prompt[slice(*index.span(first, stop))].split())
    if _PLAIN.fullmatch(text) and word_keys(text) == index.keys[first:stop]:
        return text
    return " ".join(index.prompt[start:end] for start, end in index.spans[first:stop])
