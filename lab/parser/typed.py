"""Prompts by real users: choosing some to learn from, and cleaning their model-made labels."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from ...binding.spec import Span, Spec
from ...binding.spec.words import word_keys

_LONGEST = 220  # characters
# The public collections are unfiltered. Anything sexual, or with a child's age, is left out.
_UNWANTED = re.compile(
    r"year.?old|\b\d+ ?y\.?o\b|teen|loli|little (girl|boy)|ballerina|tween|nud[ei]|naked|nsfw"
    r"|naturist|sex|porn|erotic|hentai|topless|breast|boob|nipple|twerk|exhibition|underw|lingerie"
    r"|panties|bikini|swimwear|yiff|fetish|bdsm|cleavage|skimpy|\bass\b|butt\b|\bcum|cock\b",
    re.IGNORECASE,
)
_ARTICLE = re.compile(r"\b(an?|two|three)\b", re.IGNORECASE)


def choose(prompts: Iterable[str]) -> list[str]:
    """One of each family of near-copies."""
    usable = (p for p in prompts if len(p) <= _LONGEST and not _UNWANTED.search(p))
    return list({tuple(word_keys(prompt)[:6]): prompt for prompt in usable}.values())


def clean(specs: list[Spec], things: set[str], aspects: set[str]) -> list[Spec]:
    """A parser takes every tag for a thing. Keep those whose noun is one somewhere else."""
    counted = Counter(
        _head(spec, entity)
        for spec in specs
        for entity in spec.entities
        if _ARTICLE.search(spec.prompt[: entity.start]) and "," not in spec.prompt[: entity.start]
    )
    concrete = (things | {head for head, count in counted.items() if count > 2}) - aspects

    def is_thing(spec: Spec, entity: Span) -> bool:
        _, comma, tag = spec.prompt[: entity.start].rpartition(",")
        head = _head(spec, entity)
        if not comma or _ARTICLE.search(tag):
            return head not in aspects or head in things
        return head in concrete or head.removesuffix("s") in concrete

    def is_near(spec: Spec, entity: Span, attribute: Span) -> bool:
        commas = spec.prompt[slice(*sorted([entity.end, attribute.end]))].count(",")
        return commas <= (2 if attribute < entity else spec.text(attribute).endswith("ing"))

    return [
        replace(s, attributes=frozenset(a for a in s.attributes if is_near(s, *a))).only(
            entity for entity in s.entities if is_thing(s, entity)
        )
        for s in specs
    ]


def _head(spec: Spec, entity: Span) -> str:
    return word_keys(spec.text(entity))[-1]
