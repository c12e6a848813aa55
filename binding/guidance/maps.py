"""Image-to-text attention from queries and keys: reading it, and biasing it.

Shapes: B batch, H heads, I image positions, T text tokens, N all tokens, D head width,
S groups of words.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

_ALIGNED = 8  # fused kernels want q, k and v equally wide, and a multiple of this


class Layout(NamedTuple):
    """Where an attention's queries hold the image, and its keys the text."""

    grid: tuple[int, int]
    tokens: int
    start: int = 0  # of the image
    joint_length: int | None = None  # where the text and the image share one sequence
    references: int = 0  # tokens of reference images that follow, unless a patch leaves them out
    text_at: int | list[int] = 0  # where the text starts, or each token if images interrupt it
    is_causal: bool = False  # the text never sees the image, which alone is in the queries

    @property
    def text(self) -> slice | list[int]:
        at = self.text_at
        return slice(at, at + self.tokens) if isinstance(at, int) else at

    @property
    def image(self) -> slice:
        return slice(self.start, self.start + self.grid[0] * self.grid[1])

    @property
    def lengths(self) -> tuple[int, int]:
        """Of the queries and the keys."""
        queries = None if self.is_causal else self.joint_length
        return (queries or self.image.stop, self.joint_length or self.tokens)

    def holds(self, queries: int, keys: int) -> bool:
        more = {queries - self.lengths[0], keys - self.lengths[1]}
        return more <= {0, self.references}


@dataclass(frozen=True)
class Bias:
    """Adds gains[s, i] to the logits between position i and each word of group s."""

    gains: Tensor  # (B, S, I)
    words: Tensor  # (B, S, T), 0 or 1

    def plus(self, other: "Bias") -> "Bias":
        return Bias(
            torch.cat([self.gains, other.gains], 1), torch.cat([self.words, other.words], 1)
        )

    def dense(self) -> Tensor:
        """(B, 1, I, T)."""
        return (self.gains.mT @ self.words)[:, None]


def split_heads(x: Tensor, width: int) -> Tensor:
    """(B, N, H*D) to (B, H, N, D)."""
    return x.reshape(*x.shape[:2], -1, width).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Any of the host's attention masks as one to add to logits (B, H, N, N)."""
    if mask is None:
        return None
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)
    mask = mask[None] if mask.ndim == 2 else mask
    return mask[:, None] if mask.ndim == 3 else mask


def cross_map(
    q: Tensor, k: Tensor, share: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Softmax of q (B, H, I, D) on k (B, H, T, D), times `share`, mean over heads: (B, I, T)."""
    logits = q.float() @ (k.float() * q.shape[-1] ** -0.5).mT
    weights = (logits if bias is None else logits + bias.float().clamp_min(-1e9)).softmax(-1)
    if share is None:
        return weights.mean(1)
    return torch.einsum("bhit,bhi->bit", weights, share.float()) / q.shape[1]


def widened(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, bias: Bias | None
) -> tuple[Tensor, Tensor, Tensor]:
    """A joint attention's inputs (B, H, N, D) with further channels, so that none needs N x N.

    Those of q and k multiply to the bias, from image to text and back, at the scale of D.
    The first of v marks the text, so its output is the share of attention that the text gets.
    """
    groups = 0 if bias is None else bias.gains.shape[1]
    count = max(2 * groups + -2 * groups % _ALIGNED, _ALIGNED)
    more_q, more_k, more_v = (q.new_zeros(len(q), 1, x.shape[2], count) for x in (q, k, v))
    more_v[:, :, layout.text, 0] = 1
    if bias is not None:
        # Each side takes the root of the scale, which keeps both within fp16's precise range.
        gains, words = (x.mT[:, None] * q.shape[-1] ** 0.25 for x in (bias.gains, bias.words))
        there, back, words = slice(groups), slice(groups, 2 * groups), words.to(q.dtype)
        more_q[:, :, layout.image, there], more_k[:, :, layout.text, there] = gains, words
        if not layout.is_causal:
            more_k[:, :, layout.image, back], more_q[:, :, layout.text, back] = gains, words

    def with_more(x: Tensor, more: Tensor) -> Tensor:
        return torch.cat([x, more.expand(-1, x.shape[1], -1, -1)], -1)

    return with_more(q, more_q), with_more(k, more_k), with_more(v, more_v)


def text_weights(
    q: Tensor, k: Tensor, mask: Tensor | None, layout: Layout, share: Tensor | None = None
) -> Tensor:
    """The image-to-text slice (B, I, T) of an attention, as a mean over heads.

    It is the softmax over the text keys alone, times the `share` (B, H, I) that the text gets.
    """
    parts = (q[:, :, layout.image], k[:, :, layout.text], share, mask)
    if share is None:
        return cross_map(*parts)
    # Recomputing this small softmax is cheaper than keeping it for every head of every block.
    return checkpoint(cross_map, *parts, use_reentrant=False, preserve_rng_state=False)


def text_part(mask: Tensor | None, layout: Layout, bias: Bias | None) -> Tensor | None:
    """What is added to the logits from the image to the text."""
    if mask is not None:
        mask = (mask if mask.shape[2] == 1 else mask[:, :, layout.image])[..., layout.text]
    if bias is None:
        return mask
    return bias.dense() if mask is None else bias.dense() + mask


def mean_map(total_by_grid: dict[tuple[int, int], Tensor], count: int) -> Tensor:
    """The mean (B, h, w, T) of `count` maps, given their sums per grid, on the coarsest grid."""
    coarsest = min(total_by_grid)
    pooled = [
        F.adaptive_avg_pool2d(total.mT.unflatten(-1, grid), coarsest)
        for grid, total in total_by_grid.items()
    ]
    return torch.stack(pooled).sum(0).movedim(1, -1) / count
