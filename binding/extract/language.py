"""Telling whether a prompt is in a language that the extractors read."""

import re
from itertools import pairwise
from typing import Literal

from ..spec import find_words
from ..spec.words import fold
from .lexicon import FOREIGN, JOINERS, LOOKS, is_part
from .prompt import BLOCKS, HAN, is_latin

_KANA = re.compile("[\u3041-\u30ff]")


def language_of(prompt: str) -> Literal["english", "chinese", "other"]:
    """By the script of most words, and in Latin script by the commonest words."""
    found = (prompt[start:end] for start, end in find_words(prompt))
    words = [word for word in found if word[0].isalpha() and not BLOCKS.fullmatch(word)]
    others = [word for word in words if not is_latin(fold(word))]
    if len(others) * 4 > len(words) * 3:
        han = sum(bool(HAN.match(word)) for word in others)
        is_chinese = han * 2 > len(others) and len(_KANA.findall(prompt)) * 10 < han
        return "chinese" if is_chinese else "other"
    foreign = sum(
        fold(word) in FOREIGN and not (word.istitle() and after.istitle())  # not "Las Vegas"
        for word, after in pairwise(words)
    )
    english = sum(key in JOINERS or key in LOOKS or is_part(key) for key in map(fold, words))
    return "other" if foreign * 7 >= len(words) and foreign > english else "english"
