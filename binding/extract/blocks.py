"""Blocks: the way to part subjects that works in any language, and the advice to use it."""

import re
from dataclasses import replace

from ..spec import Span, Spec, Subject, find_words
from ..spec.words import BLOCK_END
from .prompt import BLOCKS
from .subjects import MAX_SUBJECTS

_NOUN_WORDS = 4  # of a block's first phrase, which names it
_CROWD = re.compile(r"(?<![a-z\d])(?:([1-6])\+? ?|multiple[ _])(girl|boy|other)s?(?![a-z])", re.I)
_ADVICE = (
    "The prompt has several characters, but does not say whose each tag is. Give each character "
    "a block: 2girls, park BREAK 1girl, red hair, white dress BREAK 1girl, blue hair, black suit"
)


def read(prompt: str, known: str) -> Spec:
    """A subject for each block of a prompt that is not in the languages `known`."""
    has_sentences = re.search(r"[.!?](?:\s|$)", prompt)
    ends = BLOCK_END if has_sentences or BLOCKS.search(prompt) else "\n"
    cuts = [0, *(at for end in re.finditer(ends, prompt) for at in end.span()), len(prompt)]
    blocks = [
        [Span(start + a, start + b) for a, b in words]
        for start, end in zip(cuts[::2], cuts[1::2], strict=True)
        if (words := find_words(prompt[start:end]))
    ]
    note = f"The prompt does not look like {known}, so "
    if len(blocks) < 2:
        note += (
            "it was not read. Write scene BREAK first subject BREAK second subject, or use edits."
        )
        return Spec(prompt, notes=(note,))
    note += "each block was taken for one subject"
    if len(blocks) > 2:
        blocks, note = blocks[1:], f"{note}, and the first for the scene"
    subjects = tuple(_subject(prompt, words) for words in blocks[:MAX_SUBJECTS])
    return Spec(prompt, frozenset(s.noun for s in subjects), subjects=subjects, notes=(f"{note}.",))


def _subject(prompt: str, words: list[Span]) -> Subject:
    start = words[0].start
    phrase = [word for word in words[:_NOUN_WORDS] if "," not in prompt[start : word.start]]
    return Subject(Span(start, phrase[-1].end), frozenset([Span(start, words[-1].end)]))


def with_advice(spec: Spec) -> Spec:
    """Say how to part the characters of a tag list in which nobody could tell the owners."""
    counts = {kind.lower(): int(number or 2) for number, kind in _CROWD.findall(spec.prompt)[::-1]}
    if sum(counts.values()) > 1 and len(spec.subjects) < 2 and spec.prompt.count(",") > 1:
        return replace(spec, notes=(*spec.notes, _ADVICE))
    return spec
