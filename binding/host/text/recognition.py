"""Finding a prompt in another node's encoding, where images or other text surround it.

A conditioning does not say which tokens it was made of. But from T5 or a language model, a
token's vector in any surroundings stays nearer to that in the prompt's own encoding than the
prompt's other tokens are. CLIP's vectors depend on their position too much for that, so they must
be the same. They are, whatever follows them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...spec import find_words
from ...spec.breaks import BREAK
from .tokens import CLIPS, T5_IDS, T5S, Encoded

TOLERANCE = 1e-2  # per token; a GPU may not encode the same text to the same bits twice
_FAR = 1.2  # in distances to the nearest other token; beyond this, all misses count alike
_NEAR = 0.6  # a vector this close to another token's is that token
_JUMP = 0.5  # the price of other text, or padding, between two words
_ENOUGH = 0.75  # the share of tokens found, less the share that are clearly others
_ENOUGH_WINS = 0.8  # of the comparisons of a token with a rival; other words win half


def recognise(
    encoders: list[Encoded], text: str, own: Sequence[Any], other: Sequence[Any]
) -> list[Encoded]:
    """Those encoders whose words `other` holds, with the positions that they have there.

    `own` and `other` are each a tensor and its dict.
    """
    words = [span for span in find_words(text) if not BREAK.match(text, span.start)]
    found = []
    for encoder in encoders:
        at = sorted({position for word in words for position in encoder.starts(word)})
        if at and (path := _find(encoder, at, own, other)):
            moves = {old: encoder.copies * new for old, new in zip(at, path, strict=True)}
            found.append(_moved(encoder, moves))
    return found


def _find(encoder: Encoded, at: list[int], own: Sequence[Any], other: Sequence[Any]) -> list[int]:
    """The other text's token for each of the prompt's at these positions, or none."""
    ids, weights = (torch.tensor([encoder.entries[p][part] for p in at]) for part in (0, 1))
    if T5_IDS in own[1] and T5_IDS in other[1]:
        return _search(_FAR * (ids[:, None] != other[1][T5_IDS]), at, 1)
    if own[0].shape[2] != other[0].shape[2] or at[-1] >= own[0].shape[1]:
        return []
    both = (own[0][0, at], other[0][0, :: encoder.copies])
    rows, others = (x[:, encoder.channels].float().cpu() for x in both)
    at, rivals = [position // encoder.copies for position in at], ids[:, None] != ids
    if encoder.key in CLIPS or not rivals.any():
        differs = torch.cdist(F.normalize(rows), F.normalize(others)) > TOLERANCE
        is_free = (weights != 1) & (weights == 1).any()  # packs apply weights in many ways
        return _search(_FAR * (differs & ~is_free[:, None]), at, 1)
    mine = _standard(rows, rows)
    nearest = torch.cdist(mine, mine).masked_fill(~rivals, torch.inf).amin(1, keepdim=True)
    if path := _search(torch.cdist(mine, _standard(others, rows)) / nearest, at, _ENOUGH):
        return path
    # Images can move every vector far. But they come before the text, so its place is known.
    if encoder.key in T5S or (gained := len(others) - own[0].shape[1] // encoder.copies) <= 0:
        return []
    path = [position + gained for position in at]
    likeness = mine @ _standard(others[path], others[path]).T
    return path if (likeness.diagonal() > likeness)[rivals].float().mean() >= _ENOUGH_WINS else []


def _standard(rows: Tensor, like: Tensor) -> Tensor:
    """Unit vectors, without what the rows of `like` have in common."""
    spread, centre = torch.std_mean(like, 0)
    return F.normalize((rows - centre) / (spread + spread.mean()))


def _search(distances: Tensor, at: list[int], needed: float) -> list[int]:
    """A column for each row, if a `needed` share of them is then nearer than 1."""
    if len(at) > distances.shape[1]:
        return []
    path = _cheapest_path(distances.nan_to_num(_FAR).clamp_max(_FAR), at)
    is_found = distances[:, path].diagonal() < 1
    is_another = ~is_found & (distances[:, path].amin(0) < _NEAR)
    return path if is_found.sum() - is_another.sum() >= needed * len(at) else []


def _cheapest_path(costs: Tensor, at: list[int]) -> list[int]:
    """Viterbi: a rising column per row, spaced as `at` is unless a jump is worth its price."""
    count = costs.shape[1]
    total, sources = costs[0], []
    for cost, step in zip(costs[1:], torch.tensor(at).diff().tolist(), strict=True):
        spaced = F.pad(total, (step, 0), value=torch.inf)[:count]
        jumped, start = F.pad(total + _JUMP, (1, -1), value=torch.inf).cummin(0)
        sources.append(torch.where(spaced <= jumped, torch.arange(count) - step, start - 1))
        total = cost + torch.minimum(spaced, jumped)
    path = [int(total.argmin())]
    for source in reversed(sources):
        path.append(int(source[path[-1]]))
    return path[::-1]


def _moved(encoder: Encoded, moves: dict[int, int]) -> Encoded:
    entries = {new: encoder.entries[old] for old, new in moves.items()}
    positions = {c: [moves[p] for p in own if p in moves] for c, own in encoder.positions.items()}
    return replace(encoder, entries=entries, positions=positions)
