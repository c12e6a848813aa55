"""Pasted text as it would have been typed. Extractors read that, so pasting changes nothing."""

import html
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from ..spec import Span, Spec, find_words
from ..spec.model import Relation
from .lexicon import JOINERS

_TAG = re.compile(
    r"</?(?:(?P<line>br|p|div|li|ul|ol|h[1-6])|b|i|u|em|strong|span|font|mark|code|a)"
    r"(?: [\w-]+=[^<>]{0,300})? ?/?>",
    re.IGNORECASE,
)
_PLAIN = {"\u3002": ".", "\u3001": ",", "\u300c": '"', "\u300d": '"', "\u2010": "-", "\u2011": "-"}
_QUOTED = re.compile(r"""\s*(?:```\w*\s(.*)```|"+(.*[^"])"+|'(.*)'|`(.*)`)[\s.]*""", re.DOTALL)
_NARROWEST = 30  # characters in a hard-wrapped line


def plain_character(character: str) -> str:
    """A sign's plain form. Letters stay letters and signs stay signs, so no word is cut in two."""
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    if category == "Cf":  # soft hyphens, byte order marks and the like
        return ""
    if category in ("Pi", "Pf") or "QUOTATION MARK" in name or "PRIME" in name:
        return "'" if "SINGLE" in name or name == "PRIME" else '"'
    if character.isspace():
        return "\n" if character.splitlines() == [""] else " "
    folded = _PLAIN.get(character) or unicodedata.normalize("NFKC", character)
    same_kind = folded.isascii() and all(c.isalnum() == character.isalnum() for c in folded)
    return folded if same_kind else character


def plain(text: str) -> str:
    return re.sub(r"[^ -~]", lambda match: plain_character(match[0]), text.replace("\r\n", "\n"))


class Pasted:
    """`text` is the prompt without formatting, hard wraps and quotation marks round the whole."""

    def __init__(self, prompt: str) -> None:
        self._prompt = self.text = prompt
        self._origins = list(range(len(prompt)))
        self._edit(r"&(?:#\d{1,6}|[a-z]{2,6});", lambda match: html.unescape(match[0]))
        self._edit(r"\r\n|[^ -~]", lambda match: plain(match[0]))
        self._edit(r"\w[\u0300-\u036f]+", lambda match: unicodedata.normalize("NFC", match[0]))
        self._edit(_TAG, lambda match: "\n" if match["line"] else "")
        self._edit(r'\\n(?=[^\n]{0,300}")|\\(?=")', lambda match: "\n" * (match[0] == "\\n"))
        self._unquote()
        self._edit(r"\A\s+|(?<!\s)\s+\Z|(?<! ) +(?=\n)|(?<=[\n ]) +", lambda _: "")
        self._edit(r"[^\n]+(?:\n[^\n]+)*", lambda match: _unwrapped(match[0]))
        self._edit(r"(?<=\w-)\0|(?<=[\u3400-\u9fff])\0(?=[\u3400-\u9fff])", lambda _: "")
        self.text = self.text.replace("\0", " ")

    def _edit(self, pattern: str | re.Pattern[str], by: Callable[[re.Match[str]], str]) -> None:
        origins: list[int] = []
        done = 0

        def replacement(match: re.Match[str]) -> str:
            nonlocal done
            new, (start, end) = by(match), match.span()
            origins.extend(self._origins[done:start])
            origins.extend(self._origins[min(start + i, end - 1)] for i in range(len(new)))
            done = end
            return new

        self.text = re.sub(pattern, replacement, self.text)
        self._origins = origins + self._origins[done:]

    def _unquote(self) -> None:
        if (match := _QUOTED.fullmatch(self.text)) and (group := match.lastindex):
            # '"Stop" on a sign that says "go"' starts and ends with two different quotations.
            inner = re.search(r'"' if group == 2 else r"(?<!\w)'|'(?!\w)", match[group])
            if group not in (2, 3) or not inner or match[group][: inner.start()].endswith(" "):
                self.text, self._origins = match[group], self._origins[slice(*match.span(group))]

    def restore(self, spec: Spec) -> Spec:
        """A reading of `text` as a reading of the prompt."""
        if self.text == self._prompt:
            return spec
        words = find_words(self._prompt)
        starts, ends = [word.start for word in words], [word.end for word in words]

        def span(old: Span) -> Span:
            first = min(bisect_right(ends, self._origins[old.start]), len(words) - 1)
            last = max(bisect_left(starts, self._origins[old.end - 1] + 1) - 1, first)
            return Span(starts[first], ends[last])

        def spans(old: frozenset[Span]) -> frozenset[Span]:
            return frozenset(map(span, old))

        def relation(old: Relation) -> Relation:
            return span(old[0]), span(old[1]), span(old[2])

        return replace(
            spec,
            prompt=self._prompt,
            entities=spans(spec.entities),
            attributes=frozenset((span(e), span(a)) for e, a in spec.attributes),
            relations=frozenset(map(relation, spec.relations)),
            phrases=spans(spec.phrases),
            subjects=tuple(
                replace(s, noun=span(s.noun), words=spans(s.words), parts=spans(s.parts))
                for s in spec.subjects
            ),
            directions=frozenset((relation(r), way) for r, way in spec.directions),
        )


def _unwrapped(paragraph: str) -> str:
    """A paragraph with NUL for each line end that only the width of a page put there."""
    lines = paragraph.split("\n")
    width = max(map(len, lines))
    breaks = list(pairwise(lines))
    if not breaks or width < _NARROWEST or re.search(r"^(?:[-*<{}]|\"?[\w ]{1,20}\"?:)", lines[1]):
        return paragraph
    if any(len(line) + 1 + len(after.split(" ")[0]) < 0.85 * width for line, after in breaks):
        return paragraph
    in_a_phrase = any(
        line.split(" ")[-1] in JOINERS or re.search(r"\w-$", line[-2:]) for line in lines[:-1]
    )
    openers = {re.sub(r"\d.*|^an?$", "a", re.split(r"\W", line.lower())[0]) for line in lines}
    words = paragraph.split()
    is_prose = paragraph.endswith(".") or sum(w in JOINERS for w in words) * 6 > len(words)
    is_wrapped = in_a_phrase or (len(openers) > 1 and (is_prose or len(lines) > 4))
    return paragraph.replace("\n", "\0") if is_wrapped else paragraph
