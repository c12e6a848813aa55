"""Prompt syntax, handled once for every extractor: from a prompt to sentences of plain words.

The prompt has been through `pasted.py`, so its punctuation is plain.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..spec import Span, find_words
from ..spec.words import BLOCK_END, MARKUP, fold

MAX_SENTENCE = 96  # tokens; a longer sentence is cut, at a comma if it has one
QUOTATION = '"'  # stands for a whole stretch of quoted text
HAN = re.compile("[\u3400-\u9fff]+")
BLOCKS = re.compile(BLOCK_END)
STOPS = re.compile(rf"{BLOCK_END}|[.;\n](?<!\d\.(?=\d))")  # of a sentence, line or block

_CLAUSE = r"(?:(?!BREAK)[^,;\n|<(]){0,200}?(?=[,;\n|<(]|(?<=\w\w)\.(?:\s|$)|BREAK|$)"
# What an edit instruction takes out of the picture.
_UNWANTED = (
    r"(?:^|(?<=[.,;\n])|(?<=\band)|(?<=\bthen)|(?<=\bplease)) ?"
    r"(?:(?:replace|swap|substitute) [^.,;\n]{1,80}? (?:with|for|by)\b"
    r"|(?:turn|transform|convert|change) (?:the|this) [^.,;\n]{1,80}? (?:into|to(?= an? ))\b"
    r"|(?:remove|erase|delete) (?:(?! and (?:add|put|make|replace))[^.,;\n]){1,120})"
)
_QUOTED = r"(?P<quotation>(?<![A-Za-z\d])\"[^\"\n]{0,300}\"|(?<![\w.])'(?!s\b)[^'\n]{1,300}'(?!\w))"
_KEY = r"(?P<key>[\"'][\w -]{1,40}[\"'] ?:|[{}])"
_REST = (
    rf"|(?P<hidden>{MARKUP}|\\\([^()]{{0,100}}\\\)"  # a tag's qualifier: saber \(fate\)
    rf"|(?i:{_UNWANTED})"
    r"|(?i:\b(?:in (?:the )?style of|style of|art by|inspired by|(?:trending|featured) on)\b"
    r"|\b(?:painted|drawn|illustrated|photographed|directed|designed) by (?!an? )"
    r"|(?<=[,;\n|]) {0,3}(?:(?:shot|taken|captured|rendered) (?:on|with|by|using) |rendered in "
    rf"|by (?!(?:an?|the|his|her|its|their)\b))){_CLAUSE})"
    rf"|(?P<stop>(?!AND){BLOCK_END}|(?<!\b[A-Za-z\d])[.!?](?=[\s)\u3400-\u9fff]|$))"
    r"|(?P<comma>[,;:\n|\u2013\u2014]| - |</?[\w-]{1,40}>)"
    r"|(?P<sign>(?<!\bw)(?<=\w)[-/](?=\w)|&)"
)
_SYNTAX = {False: re.compile(_QUOTED + _REST), True: re.compile(_KEY + _REST)}  # by is_structured
_SHORTENED = re.compile(r"(?i)w/(o\b)?")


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
    marks = _SYNTAX[is_structured(prompt)].finditer(prompt)
    items: list[tuple[int, int, re.Match[str] | Span]] = [(m.start(), 0, m) for m in marks]
    items += [(word.start, 1, word) for word in find_words(prompt)]
    covered = 0
    for start, _, item in sorted(items, key=lambda entry: entry[:2]):
        if isinstance(item, Span):
            if start < covered:
                continue
            if short := _SHORTENED.match(prompt, start):
                covered = short.end()
                yield Token("without", Span(*short.span())) if short[1] else Token("with", item)
            else:
                yield Token(fold(prompt[start : item.end]), item)
            continue
        covered = item.end()
        if item.lastgroup == "stop" or item[0] in "{}":
            yield None
        elif item.lastgroup == "quotation":
            yield Token(QUOTATION, None)
        elif item.lastgroup in ("comma", "key") or item[0].endswith(","):
            yield Token(",", None)
        elif item.lastgroup == "sign":
            yield Token("and" if item[0] == "&" else item[0], None)


def is_structured(prompt: str) -> bool:
    """Whether a prompt is JSON, so that its quotation marks quote nothing."""
    return bool(re.search(r"""(?:^|[{\n])\s{0,3}["'][\w -]{1,40}["'] ?:""", prompt))


def is_latin(word: str) -> bool:
    return word[0].isascii()
