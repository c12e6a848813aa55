"""R-Bind's equations, for all bindings and all images of a batch at once.

Shapes: B batch, h x w = I image positions, T text tokens, N groups of tokens.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

FLOOR = 1e-8
# The direction term. Distances are shares of the picture's side.
MARGIN, SIDEWAYS, DIRECTION_SCALE = 0.25, 0.5, 10.0
# How far a figure reaches from where its noun looks, and the nearness that counts as nobody's.
REACH, REACH_DOWN, NOBODY = 0.12, 0.5, 0.1


def normalise(x: Tensor) -> Tensor:
    """A distribution over the last axis, with a small floor."""
    return (x / x.sum(-1, keepdim=True).clamp_min(1e-30) + FLOOR) / (1 + FLOOR * x.shape[-1])


def kl(p: Tensor, q: Tensor) -> Tensor:
    """Over the last axis. It is small if q covers p."""
    return (p * (p.log() - q.log())).sum(-1)


def symmetric_kl(p: Tensor, q: Tensor) -> Tensor:
    """R-Bind Eq. 2, over the last axis."""
    return 0.5 * ((p - q) * (p.log() - q.log())).sum(-1)


def pairwise_kl(p: Tensor) -> Tensor:
    """R-Bind Eq. 2 between all rows of p (B, N, I): (B, N, N)."""
    cross = p @ (p * p.shape[-1]).log().mT  # the factor cancels, and keeps the logs small
    own = cross.diagonal(dim1=1, dim2=2)
    return 0.5 * (own[:, :, None] + own[:, None] - cross - cross.mT)


def distance_weighted(rows: Tensor) -> Tensor:
    """R-Bind's A_w for rows (B, h, w, T), up to each row's scale. Manhattan distance separates."""

    def along(totals: Tensor) -> Tensor:
        steps = torch.arange(totals.shape[1], device=rows.device, dtype=rows.dtype)
        return (steps[:, None] - steps).abs() @ totals

    return along(rows.sum(2))[:, :, None] + along(rows.sum(1))[:, None]


def focus_loss(attention: Tensor, entity_maps: Tensor) -> Tensor:
    """R-Bind Eq. 5, from attention (B, h, w, T) and entity maps (B, entities, I)."""
    rows = normalise(attention)
    spread = symmetric_kl(rows, normalise(distance_weighted(rows))).mean((1, 2))
    return -spread - entity_maps.amax(2).amin(1)


def centres(maps: Tensor) -> Tensor:
    """Down and right (..., 2), as shares of the side, of maps (..., h, w).

    Squaring keeps a faint background from drawing every centre to the middle.
    """
    weights = normalise(normalise(maps.flatten(-2)).square()).view_as(maps)

    def along(totals: Tensor) -> Tensor:
        count = totals.shape[-1]
        return totals @ (torch.arange(count, device=maps.device).to(maps.dtype) + 0.5) / count

    return torch.stack([along(weights.sum(-1)), along(weights.sum(-2))], -1)


def zones(maps: Tensor) -> Tensor:
    """From subjects' maps (B, S, h, w), their shares (B, S + 1, h, w). The last is nobody's."""

    def blur(side: int, reach: float) -> Tensor:
        at = torch.arange(side, device=maps.device).to(maps.dtype) / side
        return (-0.5 * ((at[:, None] - at) / reach).square()).exp()

    near = blur(maps.shape[2], REACH_DOWN) @ maps.square() @ blur(maps.shape[3], REACH)
    near = F.pad(near / near.amax((2, 3), keepdim=True), (0, 0, 0, 0, 0, 1), value=NOBODY)
    return near / near.sum(1, keepdim=True)


def direction_losses(centre: Tensor, e1: Tensor, e2: Tensor, ways: Tensor) -> Tensor:
    """A hinge that ends once a subject's centre (B, entities, 2) is well along its direction."""
    offset = centre[:, e1] - centre[:, e2]
    along, across = (offset * ways).sum(-1), (offset * ways.flip(-1)).sum(-1).abs()
    return DIRECTION_SCALE * (MARGIN - along + SIDEWAYS * across).relu()


def attribute_losses(d: Tensor, e: Tensor, a: Tensor, words: Tensor, others: Tensor) -> Tensor:
    """R-Bind Eq. 9, 11 and 12. Rows of `e`, `a` and `words` index the distances d (B, N, N)."""
    together = d[:, e[:, None], words].amax(2)
    return together - apart(d, others, (e, e), (e, a), (a, e), (a, a))


def relation_losses(
    d: Tensor, e1: Tensor, r: Tensor, e2: Tensor, words: Tensor, others: Tensor
) -> Tensor:
    """R-Bind Eq. 13 to 15. A triple with no other to compare uses its entities' distance alone."""
    together = (d[:, e1[:, None], words] + d[:, e2[:, None], words]).amax(2)
    rest = apart(d, others, (e1, r), (e2, r), (r, e1), (r, e2), (e1, e1), (e2, e2))
    own = d[:, e1, e2]
    return together - torch.where(others.any(1), torch.minimum(own, rest), own)


def apart(d: Tensor, others: Tensor, *terms: tuple[Tensor, Tensor]) -> Tensor:
    """The sum of K over the bindings that differ from each one, over Z: a mean distance."""
    k = torch.stack([d[:, mine[:, None], theirs] for mine, theirs in terms]).mean(0)
    return (k * others).sum(2) / others.sum(1).clamp_min(1)
