"""Image-to-text attention from queries and keys.

Shapes: B batch, H heads, I image positions, T text tokens, D head width.
"""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, N, H*D) to (B, H, N, D)."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def cross_map(q: Tensor, k: Tensor, share: Tensor | float = 1.0) -> Tensor:
    """Softmax of q (B, H, I, D) on k (B, H, T, D), times `share`, mean over heads: (B, I, T)."""
    logits = q.float() @ (k.float() * q.shape[-1] ** -0.5).mT
    return (logits.softmax(-1) * share).mean(1)


def joint_map(q: Tensor, k: Tensor, tokens: int) -> Tensor:
    """The image-to-text slice (B, I, T) of a joint softmax; q and k are (B, H, T+I, D).

    The slice is the softmax over the text keys alone, times the share of attention that the
    text gets. Fused attention yields that share, with its gradient, when the values mark the
    text keys. So no I x I matrix is made.
    """
    image = q[:, :, tokens:]
    is_text = torch.zeros_like(k)  # fused kernels want values as wide as the keys
    is_text[:, :, :tokens, 0] = 1
    share = F.scaled_dot_product_attention(image, k, is_text)[..., :1].float()
    # Recomputing this small softmax is cheaper than keeping it for every head of every block.
    return checkpoint(
        cross_map, image, k[:, :, :tokens], share, use_reentrant=False, preserve_rng_state=False
    )


def mean_map(total_by_grid: dict[tuple[int, int], Tensor], count: int) -> Tensor:
    """The mean (B, h, w, T) of `count` maps, given their sums per grid, on the coarsest grid."""
    coarsest = min(total_by_grid)
    pooled = [
        F.adaptive_avg_pool2d(total.mT.unflatten(-1, grid), coarsest)
        for grid, total in total_by_grid.items()
    ]
    return torch.stack(pooled).sum(0).movedim(1, -1) / count
