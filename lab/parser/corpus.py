"""The built-in extractor's training examples: sentences with tags and arcs."""

import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ...binding.extract.lexicon import ABSTRACT, MEDIA, PLACES, PRONOUNS, is_style
from ...binding.extract.prompt import Token, sentences
from ...binding.spec import Span, Spec
from . import factual, silver, typed
from .generated import Writer, word_lists

HELD_OUT = 1000  # FACTUAL training rows kept aside, to watch training by
GENERATED = 20_000  # fresh each epoch
JOINED = 4_000
_THINGS = ("person", "animal", "thing", "place", "plural", "clothes", "pair", "body")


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
    def __init__(self, data: Path, prompts: Path, spacy_model: str, cache: Path) -> None:
        self._rng = random.Random(0)
        self._words = words = word_lists()
        listed = {name for kind in _THINGS for name in words[kind]}
        rows = factual.read(data / "factual" / "train.csv")
        captions = [factual.with_whole_names(spec, listed) for spec in rows]
        self._rng.shuffle(captions)
        self.held_out, self._captions = captions[:HELD_OUT], captions[HELD_OUT:]
        self._fixed = [example for spec in self._captions for example in examples(spec)]

        names = Counter(s.text(e).lower() for s in self._captions for e in s.entities)
        looks = Counter(s.text(a).lower() for s in self._captions for _, a in s.attributes)
        never = MEDIA | PLACES | PRONOUNS | ABSTRACT
        words["seen"] = sorted(n for n in names.keys() - never if names[n] > 1 and not is_style(n))
        words["seen_look"] = sorted(
            a for a in looks.keys() - names if looks[a] > 3 and " " not in a
        )

        prose = [
            line for file in sorted(data.glob("compbench/*_train.txt")) for line in _lines(file)
        ]
        prose += _lines(data / "abc-6k.txt")[::2]  # its prompts come in near-equal pairs
        by_users = list(silver.label(typed.choose(_lines(prompts)), spacy_model, cache))
        things = {name.split()[-1] for name in (*listed, *words["seen"])}
        modelled = [
            *silver.label(prose, spacy_model, cache),
            *typed.clean(by_users, things, set(words["aspect"]) | MEDIA),
        ]
        self._modelled = [example for spec in modelled for example in examples(spec)]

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


def _lines(path: Path) -> list[str]:
    return list(dict.fromkeys(path.read_text(encoding="utf-8").splitlines()))
