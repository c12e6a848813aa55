"""The built-in extractor's network: a BiLSTM over word pieces, a tagger and biaffine arcs.

Shapes: B sentences of equal length, N tokens.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from tokenizers import BertWordPieceTokenizer
from torch import Tensor, nn
from torch.nn import functional as F

KINDS = ("entity", "attribute", "relation")
# Tag 0 is outside any span; kind k begins with tag 2k + 1 and goes on with tag 2k + 2.
TAGS = 1 + 2 * len(KINDS)
# Arcs run from the last token of an attribute or relation to the last token of an entity.
ARCS = ("owner", "subject", "object")
EMBEDDING = 192

_HIDDEN = 176
_ARC_WIDTH = 96
_REACH = 6  # entities between an arc's ends are counted up to this


class Embeddings(nn.Module):
    """Fixed word-piece vectors, stored as bytes with a scale per row."""

    table: Tensor
    scale: Tensor

    def __init__(self, vocabulary: Sequence[str]) -> None:
        super().__init__()
        self._tokenizer = BertWordPieceTokenizer({piece: i for i, piece in enumerate(vocabulary)})
        self.register_buffer("table", torch.zeros(len(vocabulary), EMBEDDING, dtype=torch.int8))
        self.register_buffer("scale", torch.zeros(len(vocabulary), 1))

    def forward(self, words: Sequence[str]) -> Tensor:
        """Each word's mean piece and last piece: (words, 2 * EMBEDDING)."""
        model, normaliser = self._tokenizer.model, self._tokenizer.normalizer
        texts = (normaliser.normalize_str(word).replace("'s", "'") or "?" for word in words)
        pieces = [[piece.id for piece in model.tokenize(text)] for text in texts]
        ids = torch.tensor([piece for word in pieces for piece in word])
        bounds = torch.tensor([0, *accumulate(map(len, pieces))])
        vectors = self.table[ids] * self.scale[ids]
        mean = F.embedding_bag(torch.arange(len(ids)), vectors, bounds[:-1])
        return torch.cat([mean, vectors[bounds[1:] - 1]], 1)


class Network(nn.Module):
    def __init__(self, vocabulary: Sequence[str]) -> None:
        super().__init__()
        self.embeddings = Embeddings(vocabulary)
        self.dropout = nn.Dropout(0.2)
        self.project = nn.Linear(2 * EMBEDDING, _HIDDEN)
        self.lstm = nn.LSTM(_HIDDEN, _HIDDEN, 2, batch_first=True, bidirectional=True, dropout=0.2)
        self.tagger = nn.Linear(2 * _HIDDEN, TAGS)
        self.source = nn.Linear(2 * _HIDDEN, len(ARCS) * _ARC_WIDTH)
        self.target = nn.Linear(2 * _HIDDEN, len(ARCS) * _ARC_WIDTH)
        eye = torch.eye(_ARC_WIDTH, device="cpu")  # on the meta device, this takes seconds
        self.bilinear = nn.Parameter(eye.repeat(len(ARCS), 1, 1) / _ARC_WIDTH**0.5)
        self.distance = nn.Linear(2 * _HIDDEN, len(ARCS) * (2 * _REACH + 1))

    def forward(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """Tag logits (B, N, TAGS) and states, from embedded words (B, N, 2 * EMBEDDING)."""
        states = self.dropout(self.lstm(self.project(self.dropout(words)))[0])
        return self.tagger(states), states

    def arcs(self, states: Tensor, ends_entity: Tensor) -> Tensor:
        """Logits (B, ARCS, from N, to N), given which tokens (B, N) end an entity."""

        def per_arc(x: Tensor) -> Tensor:
            return x.unflatten(-1, (len(ARCS), -1)).transpose(1, 2)

        source, target = per_arc(F.gelu(self.source(states))), per_arc(F.gelu(self.target(states)))
        count = ends_entity.cumsum(1)
        between = (count[:, None] - count[:, :, None]).clamp(-_REACH, _REACH) + _REACH
        near = per_arc(self.distance(states)).gather(
            3, between[:, None].expand(-1, len(ARCS), -1, -1)
        )
        return source @ self.bilinear @ target.mT + near
