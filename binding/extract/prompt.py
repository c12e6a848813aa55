"""Prompt syntax, handled once for every extractor: from a prompt to sentences of plain words."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..spec import Span, find_words
from ..spec.words import MARKUP, fold, word_keys
from .lexicon import FOREIGN

MAX_SENTENCE = 96  # tokens; a longer sentence is cut, at a comma if it has one
QUOTATION = '"'  # stands for a whole stretch of quoted text

_CLAUSE = r"(?:(?!BREAK)[^,;\n|<(]){0,200}?(?=[,;\n|<(]|(?<=\w\w)\.(?:\s|$)|BREAK|$)"
_SYNTAX = re.compile(
    r"(?P<quotation>[\"\u201c][^\"\u201c\u201d\n]{0,300}[\"\u201d]"
    r"|(?<![\w.])['\u2018](?!s\b)[^'\u2018\u2019\n]{1,300}['\u2019](?!\w))"
    rf"|(?P<hidden>{MARKUP}|\\\([^()]{{0,100}}\\\)"  # a tag's qualifier: saber \(fate\)
    r"|(?i:\b(?:in (?:the )?style of|style of|art by|inspired by|(?:trending|featured) on)\b"
    r"|\b(?:painted|drawn|illustrated|photographed|directed|designed) by (?!an? )"
    r"|(?<=[,;\n|]) {0,3}(?:(?:shot|taken|captured|rendered) (?:on|with|by|using) |rendered in "
    rf"|by (?!(?:an?|the|his|her|its|their)\b))){_CLAUSE})"
    r"|(?P<stop>(?<![^\W_])BREAK(?![^\W_])|(?<!\b\w)[.!?]+(?=[\s)]|$))"
    r"|(?P<comma>[,;:\n|\u2013\u2014\uff0c\u3001]| - )"
    r"|(?P<sign>(?<=\w)[-/](?=\w)|&)"
)
_WHOLLY_QUOTED = re.compile(r'\s*["\u201c]([^"\u201c\u201d]*)["\u201d][\s.]*')


class Token(NamedTuple):
    text: str  # folded
    span: Span | None  # None for punctuation

    def spelling(self, prompt: str) -> str:
        return prompt[slice(*self.span)] if self.span else self.text


def span_of(tokens: Iterable[Token]) -> Span:
    """From the first word among some tokens to the last. There must be one."""
    spans = [token.span for token in tokens if token.span]
    return Span(spans[0].start, spans[-1].end)


def sentences(prompt: str) -> list[list[Token]]:
    """Words and the punctuation that matters, without markup, quoted text or artist credits."""
    found: list[list[Token]] = [[]]
    for token in _tokens(prompt):
        current = found[-1]
        if token is None:
            found.append([])
        elif token.text != "," or (current and current[-1].text != ","):
            current.append(token)
            if len(current) > MAX_SENTENCE:
                commas = [i for i, t in enumerate(current) if t.text == ","]
                cut = commas[-1] + 1 if commas else MAX_SENTENCE
                found[-1:] = [current[:cut], current[cut:]]
    trimmed = (s[:-1] if s and s[-1].text == "," else s for s in found)
    return [sentence for sentence in trimmed if any(token.span for token in sentence)]


def _tokens(prompt: str) -> Iterator[Token | None]:
    """None ends a sentence."""
    quoted = _WHOLLY_QUOTED.fullmatch(prompt)  # pasted with its quotation marks
    marks = _SYNTAX.finditer(prompt, *(quoted.span(1) if quoted else ()))
    items: list[tuple[int, int, re.Match[str] | Span]] = [(m.start(), 0, m) for m in marks]
    items += [(word.start, 1, word) for word in find_words(prompt)]
    covered = 0
    for start, _, item in sorted(items, key=lambda entry: entry[:2]):
        if isinstance(item, Span):
            if start >= covered:
                yield Token(fold(prompt[start : item.end]), item)
            continue
        covered = item.end()
        if item["stop"]:
            yield None
        elif item["quotation"]:
            yield Token(QUOTATION, None)
        elif item["comma"] or (item["hidden"] or "").endswith(","):
            yield Token(",", None)
        elif item["sign"]:
            yield Token("and" if item[0] == "&" else item[0], None)


def is_latin(word: str) -> bool:
    return word[0].isascii()


def looks_foreign(prompt: str) -> bool:
    """Whether most words are in another script, or many are another language's function words."""
    words = [word for word in word_keys(prompt) if word[0].isalpha()]
    other_script = sum(not is_latin(word) for word in words)
    function_words = sum(word in FOREIGN for word in words)
    english = any(word in ("the", "of", "and", "with", "a", "an") for word in words)
    many = function_words * 6 >= len(words) and function_words > english
    return bool(words) and (many or other_script * 4 > len(words) * 3)
