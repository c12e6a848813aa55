"""Reading the lines of the text form (docs/spec.md). This is a stored format."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal, get_args

from ..errors import BindingError
from .model import MAX_COUNT, Box, Direction, Place
from .words import WordIndex, word_keys

Kind = Literal["entity", "attribute", "relation", "phrase"]
# A line that starts with one of these in brackets is about a subject, or a relation's direction.
Label = Literal["subject", "parts", "place", "box", "count", "direction"]
Value = Place | Box | int | Direction | None

DIRECTIONS: dict[str, Direction | None] = {
    "left": (0, -1),
    "right": (0, 1),
    "above": (-1, 0),
    "below": (1, 0),
    "none": None,
}

_TOKEN = re.compile(r'(?P<text>"[^"]*"|(?<=@)\[\d{1,5}\]|[^":,>@\[\]]+)|.')
_MARKED = re.compile(r"([^\[\]]*)\[([^\[\]]*)\]([^\[\]]*)")
_QUOTES = str.maketrans("\u201c\u201d", '""')
# What autocorrection and East Asian keyboards make of the form's own signs.
_DASHES = tuple("-\u2010\u2011\u2013\u2014\u2212\uff0d")
SIGNS = str.maketrans("\uff1a\uff0c\u3001\uff1e\uff20\uff3b\uff3d\u3010\u3011\uff02", ':,,>@[][]"')
_LABEL = re.compile(rf"\s*\[\s*({'|'.join(get_args(Label))})\s*\]\s*(?=\S)", re.IGNORECASE)
_FOR = re.compile(r"\s*[\[\uff3b]for[\]\uff3d]\s*(\S.*)", re.IGNORECASE)
_VALUED = re.compile(r'(.*):([^:"]*)')
_EXAMPLES: dict[Label, str] = {
    "subject": "woman: a tall woman, her red hat",
    "parts": "woman: hat",
    "place": f"woman: left`, with one of {', '.join(get_args(Place))}",
    "box": "woman: 0, 0, 50, 100`: left, top, right and bottom in percent",
    "count": f"apples: 3`, from 1 to {MAX_COUNT}",
    "direction": f"cat > riding > dog: above`, with one of {', '.join(DIRECTIONS)}",
}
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
    number: int | None = None  # of the occurrence, from 1

    def occurrences(self, index: WordIndex) -> list[tuple[int, int]]:
        found = index.find([*self.before, *self.words, *self.after])
        if self.number is not None:
            found = islice(found, max(self.number - 1, 0), self.number)
        return [(at + len(self.before), at + len(self.before) + len(self.words)) for at in found]


@dataclass(frozen=True)
class Statement:
    line: int
    remove: bool
    kind: Kind | Label
    references: list[Reference]
    value: Value = None
    text: str = ""  # of its line
    written_for: str | None = None  # the prompt that it was made on, if it is pinned to one


def parse(text: str) -> list[Statement]:
    """One statement per entity, attribute, relation or phrase, or line with a label."""
    statements = []
    for number, raw, prompt in numbered(text):
        line = raw.strip().translate(_QUOTES)
        if not line or line.startswith(("#", "\uff03")):
            continue
        remove = line.startswith(_DASHES)
        line = line[remove:]
        try:
            try:
                found = _statements(number, remove, line.translate(SIGNS))
            except BindingError:  # such signs may also stand inside a name
                found = _statements(number, remove, line)
        except BindingError as error:
            raise BindingError(f"Cannot read the edits, line {number}: {error}") from None
        statements += [
            replace(statement, text=raw.strip(), written_for=prompt) for statement in found
        ]
    return statements


def numbered(text: str) -> Iterator[tuple[int, str, str | None]]:
    """Each line's number and text, and the prompt of the `[for]` line that it is indented under."""
    prompt = None
    for number, raw in enumerate(text.removeprefix("\ufeff").splitlines(), 1):
        if header := _FOR.fullmatch(raw):
            prompt = header[1].strip()
        else:
            prompt = None if raw[:1].strip() else prompt
            yield number, raw, prompt if raw.strip() else None


def _statements(number: int, remove: bool, line: str) -> list[Statement]:
    if label := _LABEL.match(line):
        found = _parse_labelled(label[1].lower(), line[label.end() :], remove)
        return [Statement(number, remove, *found)]
    kind, references = _parse_line(line)
    first, *rest = references
    groups = [[first, other] for other in rest] if kind == "attribute" else [references]
    return [Statement(number, remove, kind, group) for group in groups]


def _parse_labelled(label: Any, line: str, remove: bool) -> tuple[Label, list[Reference], Value]:
    value, fitting = None, ["relation" if label == "direction" else "entity"]
    try:
        if label in ("subject", "parts"):
            fitting = ["attribute", "entity"] if label == "subject" else ["attribute"]
        elif valued := _VALUED.fullmatch(line):
            line, value = valued[1], _value(label, valued[2].strip().lower())
        elif not remove:
            raise ValueError
        kind, references = _parse_line(line)
        if kind in fitting:
            return label, references, value
    except (ValueError, KeyError, TypeError):
        pass
    example = _EXAMPLES[label] if "`" in _EXAMPLES[label] else f"{_EXAMPLES[label]}`"
    raise BindingError(f"write it as in `[{label}] {example}.")


def _value(label: Label, text: str) -> Value:
    if label == "direction":
        return DIRECTIONS[text]
    if label == "place":
        return {place: place for place in get_args(Place)}[text.replace("centre", "center")]
    if label == "count" and 1 <= int(text) <= MAX_COUNT:
        return int(text)
    box = Box(*map(float, re.split(r"[\s,%]+", text.strip("%, "))))
    if label == "box" and 0 <= box.left < box.right <= 100 and 0 <= box.top < box.bottom <= 100:
        return box
    raise ValueError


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
    texts = [token[0].strip() for token in tokens]
    found = re.finditer(_REFERENCE, shape)
    return kind, [_reference(*texts[match.start() : match.end() : 2]) for match in found]


def _reference(text: str, context: str | None = None) -> Reference:
    text = text.strip('"')
    words = word_keys(text)
    if not words:
        raise BindingError(f'"{text}" holds no word.')
    if context is None:
        return Reference(f'"{text}"', [], words, [])
    if context.startswith("["):
        return Reference(f"{text}@{context}", [], words, [], int(context[1:-1]))
    context = context.strip('"')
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
