"""Image-to-text attention from queries and keys.

Shapes: B batch, H heads, I image positions, T text tokens, N all tokens, D head width.
"""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, N, H*D) to (B, H, N, D)."""
    return x.reshape(*x.shape[:2], heads, -1).transpose(1, 2)


def cross_map(
    q: Tensor, k: Tensor, share: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Softmax of q (B, H, I, D) on k (B, H, T, D), times `share`, mean over heads: (B, I, T)."""
    logits = q.float() @ (k.float() * q.shape[-1] ** -0.5).mT
    weights = (logits if bias is None else logits + bias.float().clamp_min(-1e9)).softmax(-1)
    if share is None:
        return weights.mean(1)
    return torch.einsum("bhit,bhi->bit", weights, share.float()) / q.shape[1]


def joint_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, image: slice, tokens: int
) -> tuple[Tensor, Tensor]:
    """Attention's output for q, k, v (B, H, N, D), and its image-to-text slice (B, I, T).

    The slice is the softmax over the text keys alone, times the share of attention that the
    text gets. The one fused call yields that share, with its gradient, in an extra channel of
    the values that marks the text keys. So no N x N matrix is made.
    """
    width, bias = q.shape[-1], None
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
        mask = mask[None] if mask.ndim == 2 else mask
        mask = mask[:, None] if mask.ndim == 3 else mask
        bias = (mask if mask.shape[2] == 1 else mask[:, :, image])[..., :tokens]
    # Fused kernels want the three equally wide, and a multiple of 8.
    wide_q, wide_k, wide_v = (F.pad(x, (0, 8)) for x in (q, k, v))
    wide_v[:, :, :tokens, width] = 1
    out = F.scaled_dot_product_attention(wide_q, wide_k, wide_v, mask, scale=width**-0.5)
    parts = (
        wide_q[:, :, image, :width],
        wide_k[:, :, :tokens, :width],
        out[:, :, image, width],
        bias,
    )
    # Recomputing this small softmax is cheaper than keeping it for every head of every block.
    attention = checkpoint(cross_map, *parts, use_reentrant=False, preserve_rng_state=False)
    return out[..., :width], attention


def mean_map(total_by_grid: dict[tuple[int, int], Tensor], count: int) -> Tensor:
    """The mean (B, h, w, T) of `count` maps, given their sums per grid, on the coarsest grid."""
    coarsest = min(total_by_grid)
    pooled = [
        F.adaptive_avg_pool2d(total.mT.unflatten(-1, grid), coarsest)
        for grid, total in total_by_grid.items()
    ]
    return torch.stack(pooled).sum(0).movedim(1, -1) / count
