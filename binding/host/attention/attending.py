"""One site's attention, with whatever the taps have changed about it, and its output.

Shapes: B batch, R some of its rows, H heads, I image positions, N all tokens, D head width,
C = H * D, t a text's tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...guidance.bias import Bias, in_parts, text_part, widened
from ...guidance.maps import Layout, merge_heads, text_weights
from ..models.architecture import Projection, Site
from .kernels import Kernels


class Blend(NamedTuple):
    """Keys and values in step with a cross-attention's own. They get its mask, bias and patches."""

    k: Tensor
    v: Tensor
    weight: Tensor  # the share of the output that theirs replaces; broadcasts to (B, I, 1)


class Mixture(NamedTuple):
    """How much of a cross-attention's output other texts replace."""

    rows: slice
    weights: tuple[Tensor, ...]  # (R, I, 1) for each text
    total: Tensor  # (B, I, 1)


Keys = list[tuple[Tensor, Tensor]]  # each text's keys and values (1, H, t, D)


@dataclass(frozen=True)
class Attention:
    """Before it is computed. q, k and v are (B, H, N, D)."""

    site: Site
    layout: Layout
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # additive
    bias: Bias | None = None
    blends: tuple[Blend, ...] = ()
    others: tuple[tuple[Keys, Mixture], ...] = ()
    is_paired: bool = False  # see ModelCall.is_paired

    def rows(self, rows: slice) -> tuple[Tensor, Tensor, Tensor | None]:
        """q, k and the mask of a part of the batch."""
        mask = self.mask if self.mask is None or len(self.mask) == 1 else self.mask[rows]
        return self.q[rows], self.k[rows], mask

    def biased(self, bias: Bias, *others: tuple[Keys, Mixture]) -> "Attention":
        bias = bias if self.bias is None else self.bias.plus(bias)
        return replace(self, bias=bias, others=self.others + others)

    def projected(self, text: Tensor, layer: Projection) -> Tensor:
        """The keys or values that a cross-attention site makes of other text (B, T, C)."""
        if self.is_paired:
            text = text[:, int(layer == "to_v") :: 2].repeat_interleave(2, 1)
        return self.site.project(text.to(self.q), layer, self.q.shape[-1])


Read = Callable[[Tensor], None] | None  # takes the image-to-text weights (B, I, T)
Stock = Callable[[Tensor, Tensor, Tensor], Tensor]  # what would have run, from q, k and v


def cross(a: Attention, read: Read, kernels: Kernels, stock: Stock) -> Tensor:
    if read:
        read(text_weights(a.q, a.k, text_part(a.mask, a.layout, a.bias), a.layout))

    def attend(k: Tensor, v: Tensor) -> Tensor:
        if a.bias is None:
            return stock(a.q, k, v)
        added = a.bias.mask(a.q.dtype) if a.mask is None else text_part(a.mask, a.layout, a.bias)
        out = merge_heads(kernels.general(a.q, k, v, added))
        if not kernels.has_other:
            return out
        # Another pack's attention may not take a mask. It gets the bias's effect added.
        return stock(a.q, k, v) + out - merge_heads(kernels.general(a.q, k, v, a.mask))

    out = base = attend(a.k, a.v)
    for k, v, weight in a.blends:
        other = attend(*(x.expand(len(a.q), -1, -1, -1) for x in (k, v)))
        out = torch.addcmul(out, other - base, weight.to(out))
    for keys, mixture in a.others:
        out = torch.addcmul(out, base, mixture.total, value=-1)
        _add_others(out[mixture.rows], a.q[mixture.rows], keys, mixture, kernels)
    return out


def _add_others(out: Tensor, q: Tensor, keys: Keys, mixture: Mixture, kernels: Kernels) -> None:
    """All rows read the same texts, so they go as one long picture.

    Nothing is broadcast over a batch, which some of CUDA's kernels get wrong.
    """
    if len(q) > 1:
        q = q.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None]
    for (k, v), weight in zip(keys, mixture.weights, strict=True):
        out.addcmul_(kernels.general(q, k, v, None).transpose(1, 2).reshape(out.shape), weight)


def joint(a: Attention, read: Read, kernels: Kernels, stock: Stock) -> Tensor:
    if not read:
        if a.bias is None:
            return stock(a.q, a.k, a.v)
        if a.mask is None and not a.layout.is_causal and kernels.has_totals(a.q):
            return merge_heads(in_parts(a.q, a.k, a.v, a.layout, a.bias, kernels.with_totals))
    width, (q, k, v), out = a.q.shape[-1], widened(a.q, a.k, a.v, a.layout, a.bias), None
    if read:
        out = kernels.general(q, k, v, a.mask, width)
        added, share = text_part(a.mask, a.layout, a.bias), out[:, :, a.layout.image, width]
        read(text_weights(q[..., :width], k[..., :width], added, a.layout, share))
    if kernels.has_other and a.bias is None:
        return stock(a.q, a.k, a.v)
    if kernels.has_other or out is None:
        out = kernels.chained(q, k, v, a.mask, width)
    return merge_heads(out[..., :width])
