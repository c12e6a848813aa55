"""A prompt as the subject network reads it: words and signs, cut into word pieces."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tokenizers.models import WordPiece

from ..spec import Span, find_words
from ..spec.words import BLOCK_END, MARKUP, fold
from .lexicon import stem
from .prompt import HAN, is_structured

START, BLOCK, UNKNOWN, MASK = "[CLS]", "[SEP]", "[UNK]", "[MASK]"
SHAPES = 4  # lower case, capitalised, upper case, a word's later pieces
_LONGEST_HAN_WORD = 4
_SIGN = re.compile(
    rf"{MARKUP}|(?P<block>{BLOCK_END})|(?P<sign>([,.;:!?|\n(){{}}\[\]<>/&\"=+\u2013\u2014-])\3*)"
)


@dataclass
class Pieces:
    ids: list[int] = field(default_factory=list)
    shapes: list[int] = field(default_factory=list)
    # The rest are per word. A Chinese word may be several signs.
    words: list[Span] = field(default_factory=list)
    firsts: list[int] = field(default_factory=list)  # its first piece
    stems: list[int] = field(default_factory=list)  # equal for forms of one word
    after_stop: list[bool] = field(default_factory=list)  # it starts a sentence, line or block


class Vocabulary:
    def __init__(self, entries: Sequence[str]) -> None:
        self.ids = {entry: i for i, entry in enumerate(entries)}
        self._model = WordPiece(self.ids, unk_token=UNKNOWN, max_input_chars_per_word=30)

    def cut(self, prompt: str, limit: int) -> Pieces:
        """The words that start within the first `limit` pieces."""
        out, stopped = Pieces(), True
        stems: dict[str, int] = {}
        for text, span in self._items(prompt):
            if len(out.ids) >= limit:
                break
            if span is None:
                stopped |= text in (BLOCK, "\u00b6", ".", ";", "|", "!", "?")
                out.ids.append(self.ids[text])
                out.shapes.append(0)
                continue
            key = "".join(c for c in fold(text) if not unicodedata.combining(c))
            parts = [key] if key in self.ids else re.findall(r"\d+|'|[^\d']+", key) or ["?"]
            ids = [piece.id for part in parts for piece in self._model.tokenize(part)]
            out.words.append(span)
            out.firsts.append(len(out.ids))
            out.stems.append(stems.setdefault(stem(key), len(stems)))
            out.after_stop.append(stopped)
            out.ids += ids
            out.shapes += [text[0].isupper() + (len(text) > 1 and text.isupper())]
            out.shapes += [SHAPES - 1] * (len(ids) - 1)
            stopped = False
        return out

    def _items(self, prompt: str) -> Iterator[tuple[str, Span | None]]:
        """Words with their spans, and signs with none."""
        unquoted, shouted = is_structured(prompt), prompt.isupper()
        signs = (
            (m.start(), m.end(), m["sign"][0].replace("\n", "\u00b6") if m["sign"] else BLOCK)
            for m in _SIGN.finditer(prompt)
            if (m["sign"] or m["block"])
            and not (unquoted and m[0][0] == '"')
            and not (shouted and m[0] == "AND")
        )
        covered = 0
        items = [*signs, *((start, end, "") for start, end in find_words(prompt))]
        for start, end, sign in sorted(items, key=lambda item: (item[0], not item[2])):
            if start < covered:
                continue
            if not sign and (run := HAN.match(prompt, start, start + _LONGEST_HAN_WORD)):
                known = (e for e in range(run.end(), start, -1) if prompt[start:e] in self.ids)
                end = next(known, end)
            covered = end
            word = prompt[start:end].lower() if shouted else prompt[start:end]
            yield (sign, None) if sign else (word, Span(start, end))
