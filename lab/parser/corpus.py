"""The built-in extractor's training examples: sentences with tags and arcs."""

import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ...binding.extract.lexicon import MEDIA, PLACES, PRONOUNS, is_style
from ...binding.extract.prompt import Token, sentences
from ...binding.spec import Span, Spec
from . import factual, silver
from .generated import Writer, word_lists

HELD_OUT = 1000  # FACTUAL training rows kept aside, to watch training by
GENERATED = 30_000  # fresh each epoch
JOINED = 4_000


@dataclass(frozen=True)
class Example:
    words: list[str]
    tags: list[int]
    arcs: list[tuple[int, int, int]]  # arc, from, to


def examples(spec: Spec) -> list[Example]:
    return [_example(spec, sentence) for sentence in sentences(spec.prompt)]


def _example(spec: Spec, sentence: list[Token]) -> Example:
    tags, ends = [0] * len(sentence), {}
    kinds = (spec.entities, {a for _, a in spec.attributes}, {r for _, r, _ in spec.relations})
    for kind, spans in reversed(list(enumerate(kinds))):
        for span in spans:
            inside = [
                i for i, token in enumerate(sentence) if token.span and token.span.overlaps(span)
            ]
            if inside:
                first, ends[span] = inside[0], inside[-1]
                tags[first : ends[span] + 1] = [2 * kind + 1] + [2 * kind + 2] * (
                    ends[span] - first
                )
    arcs = [
        *((0, a, e) for e, a in spec.attributes),
        *((1, r, s) for s, r, _ in spec.relations),
        *((2, r, o) for _, r, o in spec.relations),
    ]
    found = [(arc, ends[a], ends[b]) for arc, a, b in arcs if a in ends and b in ends]
    return Example([token.text for token in sentence], tags, found)


class Corpus:
    def __init__(self, data: Path, typed: Path, spacy_model: str) -> None:
        self._rng = random.Random(0)
        captions = list(factual.read(data / "factual" / "train.csv"))
        self._rng.shuffle(captions)
        self.held_out = captions[:HELD_OUT]
        self._words = word_lists()
        self._captions = captions[HELD_OUT:]
        prose = [*sorted(data.glob("compbench/*_train.txt")), data / "abc-6k.txt"]
        short = [line for line in _lines(typed) if len(line) < 250]
        modelled = [
            *silver.label(
                [line for file in prose for line in _lines(file)], spacy_model, tags=False
            ),
            *map(self._without_style_tags, silver.label(short, spacy_model, tags=True)),
        ]
        self._fixed = [example for spec in self._captions for example in examples(spec)]
        self._modelled = [example for spec in modelled for example in examples(spec)]
        names = Counter(s.text(e).lower() for s in self._captions for e in s.entities)
        looks = Counter(s.text(a).lower() for s in self._captions for _, a in s.attributes)
        never = MEDIA | PLACES | PRONOUNS
        self._words["seen"] = sorted(
            n for n, k in names.items() if k > 1 and n not in never and not is_style(n)
        )
        self._words["seen_look"] = sorted(
            a for a, k in looks.items() if k > 3 and " " not in a and a not in names
        )

    def epoch(self, modelled_share: float) -> list[Example]:
        rng = self._rng
        fresh = [
            *(Writer(rng, self._words).prompt() for _ in range(GENERATED)),
            *(self._joined() for _ in range(JOINED)),
        ]
        modelled = rng.sample(self._modelled, int(modelled_share * len(self._modelled)))
        return [*self._fixed, *modelled, *(e for spec in fresh for e in examples(spec))]

    def _joined(self) -> Spec:
        """Several captions as one sentence."""
        out = Spec("")
        for spec in self._rng.sample(self._captions, self._rng.randint(2, 4)):
            lead = out.prompt + (
                self._rng.choice([", ", ", ", ", and ", " while "]) if out.prompt else ""
            )

            def moved(span: Span, by: int = len(lead)) -> Span:
                return Span(span.start + by, span.end + by)

            out = Spec(
                lead + spec.prompt.rstrip(". "),
                out.entities | set(map(moved, spec.entities)),
                out.attributes | {(moved(e), moved(a)) for e, a in spec.attributes},
                out.relations | {(moved(s), moved(r), moved(o)) for s, r, o in spec.relations},
            )
        return out

    def _without_style_tags(self, spec: Spec) -> Spec:
        """The rules take "film grain", and a lone name after a comma, for things."""
        styles, aspects = {s.lower() for s in self._words["style"]}, set(self._words["aspect"])

        def is_thing(entity: Span) -> bool:
            before, after = spec.prompt[: entity.start], spec.prompt[entity.end :]
            name = spec.text(entity)
            tag = (before.rpartition(",")[2] + name + after.partition(",")[0]).strip()
            is_name = "," in before and tag == name and name.istitle()
            return not (is_name or tag.lower() in styles or name.lower().split()[-1] in aspects)

        return spec.only(filter(is_thing, spec.entities))


def _lines(path: Path) -> list[str]:
    return list(dict.fromkeys(path.read_text(encoding="utf-8").splitlines()))
