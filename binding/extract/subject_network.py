"""The network that finds subjects: a small BERT, a word tagger, and links between stretches.

A stretch is a run of words about one subject. Each starts a subject or links to an earlier one.
Shapes: B prompts, T pieces, W words, S stretches.
"""

from collections.abc import Sequence
from typing import NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ..spec.model import Place
from .pieces import SHAPES, START, Pieces, Vocabulary

SCENE, STARTS, GOES_ON = range(3)  # a word's tag
PLACES: tuple[Place | None, ...] = (None, *get_args(Place))
WINDOW = 400  # pieces that are encoded together
WIDTH = 384

_HEADS = 12
_HIDDEN = 192
_FAR = 8  # stretches are counted up to this


class Words(NamedTuple):
    states: Tensor  # (B, W, _HIDDEN)
    meanings: Tensor  # (B, W, WIDTH), out of context
    stems: Tensor  # (B, W)
    tags: Tensor  # logits (B, W, 3)
    nouns: Tensor  # logits (B, W): the word names its subject
    places: Tensor  # logits (B, W, PLACES)


def padded(rows: Sequence[Sequence[int]], value: int = 0) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, value)


class Layer(nn.Module):
    """A BERT layer."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, 1e-12), nn.LayerNorm(WIDTH, 1e-12)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        # Written out, since the fused kernel's backward pass is several times slower on a CPU.
        mixed = (q * q.shape[3] ** -0.5 @ k.mT + padding.to(q.dtype)).softmax(3) @ v
        x = self.norm1(x + self.out(mixed.transpose(1, 2).flatten(2)))
        return self.norm2(x + self.down(F.gelu(self.up(x))))


class SubjectNetwork(nn.Module):
    table: Tensor

    def __init__(self, entries: Sequence[str], layers: int) -> None:
        super().__init__()
        self.vocabulary = Vocabulary(entries)
        self.register_buffer("table", torch.empty(len(entries), WIDTH))  # fixed in training
        self.positions = nn.Parameter(torch.zeros(WINDOW + 1, WIDTH))
        self.shapes = nn.Parameter(torch.zeros(SHAPES, WIDTH))
        self.norm = nn.LayerNorm(WIDTH, 1e-12)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.dropout = nn.Dropout(0.1)
        self.neighbours = nn.Linear(3 * WIDTH, _HIDDEN)
        self.tagger = nn.Linear(_HIDDEN, 3 + 1 + len(PLACES))
        self.linker = Linker()

    def forward(self, prompts: Sequence[Pieces]) -> Words:
        ids, shapes = padded([p.ids for p in prompts], -1), padded([p.shapes for p in prompts])
        windows = zip(ids.split(WINDOW, 1), shapes.split(WINDOW, 1), strict=True)
        x = self.dropout(torch.cat([self._encode(*window) for window in windows], 1))
        x = F.pad(x * (ids >= 0)[..., None], (0, 0, 1, 1))
        rows, firsts = torch.arange(len(prompts))[:, None], padded([p.firsts for p in prompts])
        states = F.gelu(self.neighbours(torch.cat([x[rows, firsts + i] for i in range(3)], 2)))
        tags, nouns, places = self.tagger(states).float().split([3, 1, len(PLACES)], 2)
        meanings, stems = self.table[ids[rows, firsts]], padded([p.stems for p in prompts])
        return Words(states.float(), meanings, stems, tags, nouns[..., 0], places)

    def _encode(self, ids: Tensor, shapes: Tensor) -> Tensor:
        ids, shapes = F.pad(ids, (1, 0), value=self.vocabulary.ids[START]), F.pad(shapes, (1, 0))
        x = self.table[ids] + F.embedding(shapes, self.shapes) + self.positions[: ids.shape[1]]
        x = self.dropout(self.norm(x))
        padding = torch.where(ids < 0, -1e4, 0.0)[:, None, None]
        for layer in self.layers:
            x = layer(x, padding)
        return x[:, 1:]


class Linker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weigh = nn.Linear(_HIDDEN, 3)
        self.summary = nn.Linear(3 * _HIDDEN, _HIDDEN)
        self.order = nn.Parameter(torch.zeros(_FAR + 1, _HIDDEN))
        self.sides = nn.Linear(_HIDDEN, 4 * _HIDDEN)
        self.distance = nn.Parameter(torch.zeros(_FAR + 1, _HIDDEN))
        self.likeness = nn.Linear(4, _HIDDEN)
        self.link = nn.Linear(_HIDDEN, 1)
        self.new = nn.Linear(_HIDDEN, 1)

    def forward(self, words: Words, stretch: Tensor) -> Tensor:
        """Logits (B, S, S) of each stretch's earlier stretch, or of itself for a new subject.

        `stretch` (B, W) numbers each word's stretch, and is -1 for scene words.
        """
        number = torch.arange(int(stretch.max()) + 1)
        inside = stretch[:, None] == number[:, None]  # (B, S, W)
        *attention, gate = self.weigh(words.states).unbind(2)
        named = words.nouns.detach()
        opening = inside & (inside.cumsum(2) == 1)
        focus = [
            torch.where(inside, scores[:, None], -1e4).softmax(2)
            for scores in (attention[0] + named, attention[1])
        ]
        pooled = torch.cat([w @ words.states for w in (*focus, opening.float())], 2)
        own = F.gelu(self.summary(pooled)) + self.order[number.clamp(max=_FAR)]

        same = (words.stems[:, :, None] == words.stems[:, None]).float()
        gated, nouns = (inside * x.sigmoid()[:, None] for x in (gate, named))
        meaning = F.normalize(focus[0] @ words.meanings, dim=2)
        start, end = opening.float().argmax(2), inside.cumsum(2).argmax(2)
        gap = (start[:, :, None] - end[:, None]).clamp(min=1)
        shared = [(x @ same @ x.mT).clamp(max=2) * 2 for x in (gated, nouns)]
        likeness = torch.stack([*shared, 3 * meaning @ meaning.mT, 2 / gap], 3)

        later, earlier, query, key = self.sides(own).chunk(4, 2)
        apart = number[:, None] - number
        pairs = later[:, :, None] + earlier[:, None] + query[:, :, None] * key[:, None]
        pairs = pairs + self.likeness(likeness) + self.distance[apart.clamp(0, _FAR)]
        logits = torch.where(apart == 0, self.new(own), self.link(F.gelu(pairs))[..., 0])
        return logits.masked_fill(apart < 0, -1e4)


def stretches(owned: Tensor, starts: Tensor) -> Tensor:
    """Each word's stretch (B, W), from which words have an owner and which must start one."""
    first = owned & (starts | ~F.pad(owned, (1, 0))[:, :-1])
    return torch.where(owned, first.cumsum(1) - 1, -1)


def may_start(tags: Tensor) -> Tensor:
    """A stretch is cut wherever the owner may change. The linker can join the halves again."""
    return tags[..., STARTS] - tags[..., GOES_ON] > -2
