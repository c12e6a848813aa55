"""Image-to-text attention from queries and keys.

Shapes: B batch, H heads, I image positions, T text tokens, N all tokens, D head width.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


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


def mean_map(total_by_grid: dict[tuple[int, int], Tensor], count: int) -> Tensor:
    """The mean (B, h, w, T) of `count` maps, given their sums per grid, on the coarsest grid."""
    coarsest = min(total_by_grid)
    pooled = [
        F.adaptive_avg_pool2d(total.mT.unflatten(-1, grid), coarsest)
        for grid, total in total_by_grid.items()
    ]
    return torch.stack(pooled).sum(0).movedim(1, -1) / count
