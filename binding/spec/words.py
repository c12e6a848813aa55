"""What counts as a word of a prompt, and finding words by their text."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from .breaks import keyword
from .model import Span

# ComfyUI's and other packs' markup: <lora:name:1>, embedding:name and the number in (word:1.3).
MARKUP = r"<[A-Za-z]{1,20}:[^<>]{0,300}>|(?<!\w)embedding:[^\s()<\[]*|: ?[-+]?[\d.]{1,20} ?(?=\))"
# What ComfyUI's packs and the regional tools of other programs part a prompt's blocks with.
BLOCK_END = keyword("BREAK|AND|COUPLE|ADD(?:COL|ROW|COMM|BASE)") + r"|\[SEP\]"

_SINGLE = "\u2600-\u27bf\u3041-\u30ff\u3400-\u9fff\U0001f300-\U0001faff"  # emoji, kana, Han
_UNSPACED = "\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese, Khmer
_MARKS = "".join(c for c in map(chr, range(0x300, 0x1B00)) if unicodedata.category(c)[0] == "M")
_LETTER = rf"(?:[^\W_{_SINGLE}{_UNSPACED}]|[{_MARKS}])"
_SIGN = rf"[{_SINGLE}]|(?=\w)[{_UNSPACED}][{_MARKS}]*"
_WORD = re.compile(rf"{MARKUP}|(?P<word>['\u2019][sS](?!{_LETTER})|{_SIGN}|{_LETTER}+)")


def find_words(text: str) -> list[Span]:
    """Runs of letters and digits, 's, emoji and the signs of unspaced scripts, outside markup."""
    return [Span(*match.span()) for match in _WORD.finditer(text) if match["word"]]


def fold(text: str) -> str:
    """The form in which text is compared: no case, and one spelling per accent."""
    return unicodedata.normalize("NFKD", text.replace("\u2019", "'")).casefold()


def word_keys(text: str) -> list[str]:
    return [fold(text[start:end]) for start, end in find_words(text)]


class WordIndex:
    """A prompt's words, searchable by sequence."""

    def __init__(self, prompt: str) -> None:
        self.prompt = prompt
        self.spans = find_words(prompt)
        self.keys = [fold(prompt[start:end]) for start, end in self.spans]
        # One character per distinct word, so that str.find does the searching.
        self._codes = {key: chr(i) for i, key in enumerate(dict.fromkeys(self.keys), 1)}
        self._coded = self._encode(self.keys)
        self._starts = {span.start: i for i, span in enumerate(self.spans)}
        self._ends = {span.end: i + 1 for i, span in enumerate(self.spans)}

    def find(self, keys: Sequence[str]) -> Iterator[int]:
        """The index of the first word of each occurrence."""
        needle, at = self._encode(keys), -1
        while (at := self._coded.find(needle, at + 1)) >= 0:
            yield at

    def is_unique(self, first: int, stop: int) -> bool:
        needle = self._coded[first:stop]
        return self._coded.find(needle) == first and self._coded.find(needle, first + 1) < 0

    def span(self, first: int, stop: int) -> Span:
        return Span(self.spans[first].start, self.spans[stop - 1].end)

    def bounds(self, span: Span) -> tuple[int, int]:
        """The inverse of `span`."""
        return self._starts[span.start], self._ends[span.end]

    def gap(self, at: int) -> str:
        """The text before a word, or after the last."""
        end = self.spans[at].start if at < len(self.spans) else None
        return self.prompt[self.spans[at - 1].end if at else 0 : end]

    def numbers(self, spans: Iterable[Span]) -> set[int]:
        return {at for span in spans for at in range(*self.bounds(span))}

    def head(self, span: Span) -> str:
        """A span's last word."""
        return self.keys[self._ends[span.end] - 1]

    def _encode(self, keys: Sequence[str]) -> str:
        return "".join(self._codes.get(key, "\0") for key in keys)
