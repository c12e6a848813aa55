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
from .tokens import CLIPS, T5_IDS, Encoded

TOLERANCE = 1e-2  # per token; a GPU may not encode the same text to the same bits twice
_FAR = 1.2  # in distances to the nearest other token; beyond this, all misses count alike
_NEAR = 0.6  # a vector this close to another token's is that token
_JUMP = 0.5  # the price of other text, or padding, between two words
_ENOUGH = 0.75  # the share of tokens found, less the share that are clearly others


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
    needed = 1.0
    if T5_IDS in own[1] and T5_IDS in other[1]:
        distances = _FAR * (ids[:, None] != other[1][T5_IDS])
    elif own[0].shape[2] == other[0].shape[2] and at[-1] < own[0].shape[1]:
        both = (own[0][0, at], other[0][0, :: encoder.copies])
        rows, others = (x[:, encoder.channels].float().cpu() for x in both)
        if encoder.key in CLIPS or len(ids.unique()) == 1:
            differs = torch.cdist(F.normalize(rows), F.normalize(others)) > TOLERANCE
            is_free = (weights != 1) & (weights == 1).any()  # packs apply weights in many ways
            distances = _FAR * (differs & ~is_free[:, None])
        else:
            distances, needed = _distances(ids, rows, others), _ENOUGH
    else:
        return []
    if len(at) > distances.shape[1]:
        return []
    path = _cheapest_path(distances.clamp_max(_FAR), [p // encoder.copies for p in at])
    is_found = distances[:, path].diagonal() < 1
    is_another = ~is_found & (distances[:, path].amin(0) < _NEAR)
    return path if is_found.sum() - is_another.sum() >= needed * len(at) else []


def _distances(ids: Tensor, rows: Tensor, others: Tensor) -> Tensor:
    """From each of the prompt's tokens to each other row, over that to its nearest other token."""
    spread, centre = torch.std_mean(rows, 0)
    rows, others = (F.normalize((x - centre) / (spread + spread.mean())) for x in (rows, others))
    nearest = torch.cdist(rows, rows).masked_fill(ids[:, None] == ids, torch.inf).amin(1)
    return (torch.cdist(rows, others) / nearest[:, None]).nan_to_num(_FAR)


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
