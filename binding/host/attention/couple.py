"""Cross-attention under Attention Couple, which gives each of its masks a copy of the batch.

In a positive cond's place, the batch then holds that cond's own rows, and after them the same
queries with each other prompt. All texts are repeated to a common length.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .calls import ModelCall

_NEGATIVE = 1


def own_rows(call: ModelCall, rows: int, keys: int) -> tuple[list[slice], int] | None:
    """Where each chunk of the call is among so many rows, and its keys. None if not coupled."""
    kinds, inputs = call.options.get("cond_or_uncond", ()), call.inputs
    positives = sum(kind != _NEGATIVE for kind in kinds)
    if not call.architecture.is_cross or rows <= inputs.batch or not positives:
        return None
    size, tokens = inputs.batch // len(kinds), inputs.tokens // (1 + call.is_paired)
    more, odd = divmod(rows - inputs.batch, size * positives)
    if odd or keys % tokens:
        return None
    found, start = [], 0
    for kind in kinds:
        found.append(slice(start, start + size))
        start += size * (1 if kind == _NEGATIVE else 1 + more)
    return found, tokens


def coupled(
    chunks: list[slice],
    tokens: int,
    qkv: list[Tensor],
    stock: Callable[..., Tensor],
    attend: Callable[[list[Tensor]], Tensor],
) -> Tensor:
    """`attend` gives the output of the call's own rows. The other prompts' stays as it is."""
    q, k, v = (torch.cat([x[rows] for rows in chunks]) for x in qkv)
    own, out = attend([q, k[:, :, :tokens], v[:, :, :tokens]]), stock(*qkv).clone()
    for rows, part in zip(chunks, own.chunk(len(chunks)), strict=True):
        out[rows] = part
    return out
