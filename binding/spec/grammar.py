"""Reading the lines of the text form (docs/spec.md). This is a stored format."""

import re
from dataclasses import dataclass
from typing import Literal

from ..errors import BindingError
from .words import WordIndex, word_keys

Kind = Literal["entity", "attribute", "relation", "phrase"]

_TOKEN = re.compile(r'(?P<text>"[^"]*"|[^":,>@\[\]]+)|.')
_MARKED = re.compile(r"([^\[\]]*)\[([^\[\]]*)\]([^\[\]]*)")
_QUOTES = str.maketrans("\u201c\u201d", '""')
_REFERENCE = "T(?:@T)?"
_SHAPES: dict[Kind, str] = {
    "entity": _REFERENCE,
    "attribute": f"{_REFERENCE}:{_REFERENCE}(?:,{_REFERENCE})*,?",
    "relation": f"{_REFERENCE}>{_REFERENCE}>{_REFERENCE}",
    "phrase": rf"\[{_REFERENCE}\]",
}


@dataclass(frozen=True)
class Reference:
    """Some words, and the words that must come before and after them."""

    source: str
    before: list[str]
    words: list[str]
    after: list[str]

    def occurrences(self, index: WordIndex) -> list[tuple[int, int]]:
        found = index.find([*self.before, *self.words, *self.after])
        return [(at + len(self.before), at + len(self.before) + len(self.words)) for at in found]


@dataclass(frozen=True)
class Statement:
    line: int
    remove: bool
    kind: Kind
    references: list[Reference]


def parse(text: str) -> list[Statement]:
    """One statement per entity, attribute, relation or phrase."""
    statements = []
    for number, raw in enumerate(text.removeprefix("\ufeff").splitlines(), 1):
        line = raw.strip().translate(_QUOTES)
        if not line or line.startswith("#"):
            continue
        try:
            kind, references = _parse_line(line.removeprefix("-"))
        except BindingError as error:
            raise BindingError(f"Cannot read the edits, line {number}: {error}") from None
        first, *rest = references
        groups = [[first, other] for other in rest] if kind == "attribute" else [references]
        statements += [Statement(number, line.startswith("-"), kind, group) for group in groups]
    return statements


def _parse_line(line: str) -> tuple[Kind, list[Reference]]:
    tokens = [match for match in _TOKEN.finditer(line) if match[0].strip()]
    shape = "".join("T" if token["text"] else token[0] for token in tokens)
    if '"' in shape:
        raise BindingError("a quotation mark is not closed.")
    kind = next((kind for kind, form in _SHAPES.items() if re.fullmatch(form, shape)), None)
    if kind is None:
        raise BindingError(
            f"`{line.strip()[:80]}` is none of `ball`, `bear: grey, fluffy`, "
            "`bear > chasing > ball` and `[a grey bear]`. Quote words that hold : , > @ [ or ]."
        )
    texts = [token[0].strip().strip('"') for token in tokens]
    found = re.finditer(_REFERENCE, shape)
    return kind, [_reference(*texts[match.start() : match.end() : 2]) for match in found]


def _reference(text: str, context: str | None = None) -> Reference:
    words = word_keys(text)
    if not words:
        raise BindingError(f'"{text}" holds no word.')
    if context is None:
        return Reference(f'"{text}"', [], words, [])
    source = f'{text}@"{context}"'
    marked = _MARKED.fullmatch(context)
    if marked and word_keys(marked[2]) == words:
        return Reference(source, word_keys(marked[1]), words, word_keys(marked[3]))
    around = WordIndex(context)
    places = list(around.find(words))
    if not places:
        raise BindingError(f'in {source}, the text after @ must contain "{text}".')
    if len(places) > 1:
        raise BindingError(f"in {source}, put [brackets] round the one you mean after the @.")
    return Reference(source, around.keys[: places[0]], words, around.keys[places[0] + len(words) :])
