"""Finding the words of an earlier prompt in the prompt as it is now, or refusing to.

Words are the same words if they still describe the same noun, in the same character's stretch of
the prompt. Repeats are told apart by landmarks: words that each prompt has exactly once.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise, takewhile
from operator import eq

from .model import Span, Spec
from .words import BLOCK_END, MARKUP, WordIndex, word_keys

LINE_END = "\u00b6"  # stands for a line end in a prompt that is stored on one line
_SENTENCE = re.compile(rf"[.!?;\n\r\u3002\uff01\uff1f\uff1b{LINE_END}]")
_CLAUSE = re.compile(rf"[,|\uff0c\u3001\u060c\u2013\u2014]|{_SENTENCE.pattern}")
_BLOCK = re.compile(BLOCK_END)
_SMALL_WORDS = frozenset(
    """a an the this that these those some another each both his her its their my your our 's
    he she it they who which whose is are was were has have and or but while as of in on at to
    with without by from for near next beside behind above below under over into between""".split()
)
_ARTICLES = frozenset("a an the another".split())
_OWNING = frozenset("with in wearing holding wears holds has".split())
_REACH = 16  # words of context that settle a tie
_NAME = 4  # words. A longer noun is known by its last ones.

Name = tuple[str, ...]


def one_line(prompt: str) -> str:
    return f" {LINE_END} ".join(prompt.strip().splitlines())


def clause_starts(index: WordIndex) -> list[bool]:
    """Per word, whether a tag or clause starts with it. BREAK is one of its own."""
    return _starts(index, _CLAUSE)


def _starts(index: WordIndex, sign: re.Pattern[str]) -> list[bool]:
    blocks = [bool(_BLOCK.fullmatch(index.prompt[slice(*span)])) for span in index.spans]
    return [
        at == 0
        or blocks[at]
        or blocks[at - 1]
        or bool(sign.search(re.sub(MARKUP, "", index.gap(at))))
        for at in range(len(blocks))
    ]


def _groups(keys: list[str], starts: list[bool]) -> list[set[str]]:
    """Per word, the words of its group."""
    groups: list[set[str]] = []
    for key, is_start in zip(keys, starts, strict=True):
        groups.append(set() if is_start else groups[-1])
        groups[-1].add(key)
    return groups


class Layout:
    """A prompt cut into clauses and characters' stretches, by the nouns of today's reading."""

    def __init__(self, prompt: str, reading: Spec) -> None:
        self.index = index = WordIndex(prompt)
        self.keys, self.starts = index.keys, [*clause_starts(index), True]
        subjects = {tuple(word_keys(reading.text(s.noun)))[-_NAME:] for s in reading.subjects}
        names = subjects | {tuple(word_keys(reading.text(e)))[-_NAME:] for e in reading.entities}
        self._nouns = {
            at + len(name) - 1: name for name in sorted(names, key=len) for at in index.find(name)
        }
        self.heads = {name[-1] for name in subjects}
        stretches = _starts(index, _SENTENCE)
        for at in sorted(at for name in subjects for at in index.find(name)):
            while self._joins(at) and at - 1 not in self._nouns:
                at -= 1
            stretches[at] = True
        for at in self._departed(set(word_keys(reading.prompt))):
            stretches[at] = True
        phrases = [not self._joins(at) for at in range(len(self.keys))]
        clauses = [a or b for a, b in zip(self.starts, stretches, strict=False)]
        self._levels = [_groups(self.keys, cuts) for cuts in (stretches, clauses, phrases)]
        self.once = {key for key, n in Counter(self.keys).items() if n == 1} - _SMALL_WORDS

    def _departed(self, today: set[str]) -> Iterator[int]:
        """Clauses like "a knight with a shield", whose noun has gone and so is in no reading."""
        for start, stop in pairwise(at for at, is_start in enumerate(self.starts) if is_start):
            opening = [*takewhile(lambda key: key not in _OWNING, self.keys[start:stop])]
            is_owner = len(opening) < stop - start and not _ARTICLES.isdisjoint(opening)
            if is_owner and opening[-1] not in today:
                yield start

    def _is_filler(self, at: int) -> bool:
        key = self.keys[at]
        return key in _SMALL_WORDS or (key.endswith("ing") and at not in self._nouns)

    def _joins(self, at: int) -> bool:
        """Whether a word and the one before it are in one noun phrase."""
        return not (self.starts[at] or self._is_filler(at) or self._is_filler(at - 1))

    def path(self, stop: int) -> list[Name]:
        """The words from `stop` up to the noun that they lead to, or to the end of the phrase."""
        found: list[Name] = []
        while self._joins(stop):
            found.append(self._nouns.get(stop, (self.keys[stop],)))
            if stop in self._nouns:
                break
            stop += 1
        return found

    def is_noun(self, stop: int) -> bool:
        return stop - 1 in self._nouns

    def before(self, first: int) -> str | None:
        """The clause's last telling word before `first`."""
        while not self.starts[first]:
            first -= 1
            if not self._is_filler(first):
                return self.keys[first]
        return None

    def clause(self, first: int, stop: int) -> list[str]:
        while not self.starts[first]:
            first -= 1
        return self.keys[first : self.starts.index(True, stop)]

    def around(self, at: int, landmarks: set[str]) -> list[set[str]]:
        """The landmarks near a word: its subject's noun, then its stretch, clause and phrase."""
        found = [level[at] & landmarks for level in self._levels]
        return [found[0] & self.heads, *found]


class Carrier:
    """Carries ranges of words from an earlier prompt to the one that was read."""

    def __init__(self, earlier: str, reading: Spec, now: Layout) -> None:
        self._is_same = earlier == one_line(reading.prompt)
        self.old, self._new = now if self._is_same else Layout(earlier, reading), now
        self._landmarks = self.old.once & now.once

    def carry(self, first: int, stop: int, as_noun: bool) -> Span | None:
        """`as_noun` if the words were named as an entity or a subject."""
        old, new, size = self.old, self._new, stop - first
        if self._is_same:
            return new.index.span(first, stop)
        olds, news = ([*side.index.find(old.keys[first:stop])] for side in (old, new))

        def likeness(a: int, b: int) -> list[int]:
            pairs = zip(old.around(a, self._landmarks), new.around(b, self._landmarks), strict=True)
            # Where a repeat has gone, the next may have slid into its place.
            context = self._context(a, b, size) if len(news) >= len(olds) else 0
            return [*(len(was & now) for was, now in pairs), context]

        found = {at: likeness(first, at) for at in news if self._fits(first, at, size, as_noun)}
        best = max(found.values(), default=None)
        if best is None or [*found.values()].count(best) > 1:
            return None
        at = max(found, key=found.__getitem__)
        rivals = [r for r in olds if r != first and self._fits(r, at, size, as_noun)]
        if any(likeness(rival, at) >= best for rival in rivals):
            return None
        # A subject, or a whole tag, that has no double may go anywhere.
        is_whole = old.clause(first, stop) == new.clause(at, at + size)
        is_free = len(found) == 1 and not rivals and (is_whole or old.keys[stop - 1] in new.heads)
        return new.index.span(at, at + size) if is_free or self._stays(first, at, size) else None

    def _fits(self, first: int, at: int, size: int, as_noun: bool) -> bool:
        """Whether the words lean on the same word in both places."""
        old, new = self.old, self._new
        was, now = old.path(first + size), new.path(at + size)
        if old.starts[first + 1 : first + size] != new.starts[at + 1 : at + size]:
            return False
        if as_noun:
            return new.is_noun(at + size) or now[:1] in ([], was[:1])
        if was or now:
            return was[-1:] == now[-1:] and len(was) <= len(now)
        return new.is_noun(at + size) or old.before(first) == new.before(at)

    def _stays(self, first: int, at: int, size: int) -> bool:
        """Whether nothing says that the words are now in another character's stretch."""
        others = self._landmarks - {
            *self._new.keys[at : at + size + len(self._new.path(at + size))]
        }
        pairs = zip(self.old.around(first, others)[:2], self._new.around(at, others), strict=False)
        return all(was & now or not (was or now) for was, now in pairs)

    def _context(self, first: int, at: int, size: int) -> int:
        """How many words on either side are the same."""
        old, new = self.old.keys, self._new.keys
        before = (keys[max(i - _REACH, 0) : i][::-1] for keys, i in ((old, first), (new, at)))
        after = (keys[i + size : i + size + _REACH] for keys, i in ((old, first), (new, at)))
        return sum(len([*takewhile(bool, map(eq, *sides))]) for sides in (before, after))
