"""The built-in extractor's subjects. Where the network is unsure, words stay with the scene."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ..spec import Span, Subject, find_words
from ..spec.model import Place
from ..spec.words import fold
from .agreement import Clues
from .lexicon import AMOUNTS, ARTICLES, COUNTS, PERSONAL, PRONOUNS
from .pieces import Pieces
from .placing import count_of, if_said
from .prompt import BLOCKS, HAN
from .subject_network import PLACES, SCENE, WINDOW, SubjectNetwork, Words, may_start, stretches

WEIGHTS = Path(__file__).with_name("subjects.safetensors")
SCALE = ".scale"
MAX_PIECES = 4 * WINDOW
MAX_SUBJECTS = 16

# How likely the network must find each thing.
_OWNED, _SURE, _NEW, _LINKED, _PLACED = 0.4, 0.8, 0.9, 0.8, 0.7
_TEMPER = 0.5  # the network is surer of its links than it has reason to be
_MAX_STRETCHES = 160
_NO_NAMES = (AMOUNTS | ARTICLES | COUNTS | PRONOUNS) - PERSONAL - {"one", "couple"}
_PARTS_NAMES = re.compile(r"[^ _-]")


@dataclass
class _Draft:
    is_sure: bool
    stretches: list[int]
    mentions: list[list[int]]  # the words of the stretches that surely are its own
    clues: Clues


@cache
def load(weights: Path = WEIGHTS) -> SubjectNetwork:
    # On the meta device, making the layers draws none of the host's random numbers.
    with safe_open(weights, "pt") as file:
        about = file.metadata()
        with torch.device("meta"):
            network = SubjectNetwork(about["vocabulary"].split("\n"), int(about["layers"]))
        stored = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    state = {
        key: stored[key].float() * stored.get(key + SCALE, 1.0) for key in network.state_dict()
    }
    network.load_state_dict(state, assign=True)
    return network.eval()


@torch.inference_mode()
def read(prompt: str, entities: Collection[Span]) -> tuple[list[Subject], list[str]]:
    """The subjects, with their parts from among `entities`, and notes on what was not read."""
    network = load()
    pieces = network.vocabulary.cut(prompt, MAX_PIECES)
    if not pieces.words:
        return [], []
    with torch.autocast("cpu", torch.bfloat16, enabled=_has_bf16()):  # as it was trained
        words = network([pieces])
    stretch = _stretches(words, pieces)
    if stretch.max() < 0:
        return [], []
    reading = _Reading(prompt, pieces, words, entities)
    drafts = _drafts(network.linker(words, stretch)[0].softmax(1), stretch[0], reading)
    found = [s for draft in drafts if draft.is_sure and (s := reading.subject(draft.mentions))]
    notes = []
    if len(pieces.ids) >= MAX_PIECES and pieces.words[-1].end < find_words(prompt)[-1].end:
        notes.append(f"Only the first {len(pieces.words):,} words were searched for subjects.")
    if len(found) > MAX_SUBJECTS:
        notes.append(f"Only the first {MAX_SUBJECTS} subjects were kept.")
    if len(found) == 1 and found[0].place == "center":  # where a lone subject stands anyway
        found = [replace(found[0], place=None)]
    return sorted(found[:MAX_SUBJECTS], key=lambda subject: subject.noun), notes


def _has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _stretches(words: Words, pieces: Pieces) -> Tensor:
    """Each word's stretch (1, W). A stretch needs one word that surely has an owner."""
    owned = 1 - words.tags.softmax(2)[..., SCENE]
    starts = may_start(words.tags) | torch.tensor([pieces.after_stop])
    stretch = stretches(owned > _OWNED, starts)
    is_sure = torch.isin(stretch, stretch[owned > _SURE]) & (owned > _OWNED)
    stretch = stretches(is_sure, starts)
    return stretch.masked_fill(stretch >= _MAX_STRETCHES, -1)


def _drafts(links: Tensor, stretch: Tensor, reading: "_Reading") -> list[_Draft]:
    """Give each stretch in turn to the subject whose stretches it most likely links to."""
    drafts: list[_Draft] = []
    for number, row in enumerate(links.tolist()):
        words = (stretch == number).nonzero()[:, 0].tolist()
        clues = reading.clues(words)
        odds = [sum(row[at] for at in d.stretches) ** _TEMPER * clues.odds(d.clues) for d in drafts]
        new = row[number] ** _TEMPER
        best = max(odds, default=0)
        if row[number] > 0.5 or not best:
            drafts.append(_Draft(row[number] > _NEW, [number], [words], clues))
            continue
        draft = drafts[odds.index(best)]
        draft.stretches.append(number)
        if best > _LINKED * (sum(odds) + new):
            draft.mentions.append(words)
            draft.clues.add(clues)
    return drafts


class _Reading:
    """Turns the network's numbered words into spans of the prompt."""

    def __init__(
        self, prompt: str, pieces: Pieces, words: Words, entities: Collection[Span]
    ) -> None:
        self._prompt, self._spans, self._places = prompt, pieces.words, words.places[0].softmax(1)
        self._keys = [fold(prompt[start:end]) for start, end in pieces.words]
        self._names = {
            at
            for at, logit in enumerate(words.nouns[0].tolist())
            if logit > 0 and self._keys[at] not in _NO_NAMES
        }
        names = {self._spans[at].end for at in self._names}
        things = (e for e in entities if fold(prompt[e.start : e.end]) not in PRONOUNS)
        self._things = sorted(thing for thing in things if thing.end not in names)

    def clues(self, words: list[int]) -> Clues:
        names = [self._keys[at] for at in words if at in self._names]
        return Clues.of([self._keys[at] for at in words], names)

    def subject(self, mentions: list[list[int]]) -> Subject | None:
        words = [at for mention in mentions for at in mention]
        spans = self._runs(words, BLOCKS)
        parts = [e for e in self._things if any(s.start <= e.start < e.end <= s.end for s in spans)]
        # A block of tags may have no name, and is then called after its first tag.
        names = self._runs([at for at in words if at in self._names], _PARTS_NAMES)
        noun = next(iter(names or parts), None)
        if noun is None and not HAN.match(self._prompt, spans[0].start):
            return None
        noun = noun or self._spans[words[0]]
        opening = next(span for span in spans if span.overlaps(noun))
        return Subject(
            noun,
            frozenset(spans),
            frozenset(part for part in parts if not part.overlaps(noun)),
            place=self._place(mentions),
            count=count_of(self._prompt[opening.start : noun.end]),
        )

    def _runs(self, words: list[int], parted_by: re.Pattern[str]) -> list[Span]:
        found: list[Span] = []
        for previous, at in pairwise([-2, *words]):
            span = self._spans[at]
            if at == previous + 1 and not parted_by.search(self._prompt, found[-1].end, span.start):
                span = Span(found.pop().start, span.end)
            found.append(span)
        return found

    def _place(self, mentions: list[list[int]]) -> Place | None:
        likely = torch.stack([self._places[words].mean(0) for words in mentions]).amax(0).tolist()
        said = [place for place, p in zip(PLACES, likely, strict=True) if place and p > _PLACED]
        return if_said(said[0], self._prompt) if len(said) == 1 else None
