"""The words that say where in the picture a subject stands, and how many of it there are."""

import re

from ..spec.model import Place
from ..spec.words import WordIndex, fold
from .lexicon import is_part

SIDES: dict[str, Place] = {
    "left": "left", "right": "right", "top": "top", "bottom": "bottom", "center": "center",
    "centre": "center", "middle": "center",
}  # fmt: skip
_SAID: dict[Place, str] = {
    "left": "left|左", "right": "right|右", "top": "top|upper|上|顶",
    "bottom": "bottom|lower|下|底", "center": "center|centr|middle|left to right|中",
}  # fmt: skip
_NUMBERS = {
    **{word: n for n, word in enumerate("two three four five six seven eight nine".split(), 2)},
    **{sign: n for n, sign in enumerate("两三四五六七八九十", 2)},
    **{str(n): n for n in range(2, 21)},
    **{"ten": 10, "eleven": 11, "twelve": 12, "dozen": 12, "pair": 2, "trio": 3, "兩": 2},
}
_MEASURES = "个個只隻位名条條辆輛本朵根把张張杯瓶头匹颗棵座块件架艘支盏碗枚"
# Not the number in 6" nails, two-story houses or 3 year old twins.
_COUNT = re.compile(
    rf"(?<![a-z\d.十-])({'|'.join(_NUMBERS)})(?:(?P<han>[{_MEASURES}])|(?=girls|boys)"
    r"| (?!(?:years?|y\.?o|inch|foot|feet|cm|mm|meters?|metres?|stor[ey]+|piece|dozen)\b))"
)
_PLURAL = re.compile(r"(?:[^su]s|men|people|children|mice|geese|sheep|deer|fish|dice|cacti|oxen)$")
_ONE_PAIR = frozenset(
    "scissors headphones binoculars skis chopsticks heels slippers pliers".split()
)
_OF_A_THING = re.compile(r"(?:side )?of (?!(?:the|this) (?:picture|image|frame|photo|scene))")


def places_in(index: WordIndex) -> dict[tuple[int, int], Place]:
    """Each "on the left" and the like, by its range of words. "On the left of a dog" is none."""
    keys = index.keys
    return {
        (at - 2, at + 1): SIDES[word]
        for at, word in enumerate(keys)
        if word in SIDES
        and at > 1
        and keys[at - 2] in ("on", "at", "in", "to")
        and keys[at - 1] == "the"
        and not _OF_A_THING.match(" ".join(keys[at + 1 : at + 5]))
    }


def if_said(place: Place | None, prompt: str) -> Place | None:
    """A place that the prompt has a word for. Networks and LLMs both make places up."""
    return place if place and re.search(_SAID[place], prompt, re.IGNORECASE) else None


def count_of(phrase: str) -> int:
    """How many things a phrase names, from its start to the end of its noun."""
    text = fold(phrase)
    match, noun = _COUNT.search(text), text.split(" ")[-1]
    if not match or not (match["han"] or _PLURAL.search(text)):
        return 1
    return 1 if match[1] == "pair" and (is_part(noun) or noun in _ONE_PAIR) else _NUMBERS[match[1]]
