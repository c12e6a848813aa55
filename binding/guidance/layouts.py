"""How well a map shows a given number of separate things.

As in CountCluster (arXiv 2508.10710), a map is drawn towards that many blobs. Here they are those
of the nearest among many layouts, so a picture keeps the arrangement and sizes that it has begun.
Lengths are shares of the picture's sides.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from .losses import normalise

MAX_COUNT = 6
_LAYOUTS, _SIDE = 2048, 16
_EDGE = 0.15  # no centre is nearer to the picture's edge
_ROOM = 0.9  # shared out between the things of one row
# A blob's least and greatest deviation. Several small ones could pass for one large one.
_ONE, _SEVERAL = (0.05, 0.18), (0.08, 0.11)


def spacing(count: int, in_one_row: bool = False) -> float:
    """How far apart the centres of so many things can lie."""
    return _ROOM / (count if in_one_row else math.ceil(count**0.5))


def misfit(maps: Tensor, count: int) -> Tensor:
    """From 0 to 1 (B,): how far maps (B, h, w) are from the nearest layout."""
    height, width = (min(side, _SIDE) for side in maps.shape[1:])
    roots = normalise(F.adaptive_avg_pool2d(maps, (height, width)).flatten(1)).sqrt()
    return 1 - (roots @ _layouts(count, height, width).to(roots).T).amax(1)


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _layouts(count: int, height: int, width: int) -> Tensor:
    """The roots (_LAYOUTS, I) of distributions with `count` equal blobs."""
    generator = torch.Generator().manual_seed(0)
    centres = _EDGE + (1 - 2 * _EDGE) * torch.rand(_LAYOUTS, count, 2, generator=generator)
    for _ in range(50):  # those that are too near push each other away
        offsets = centres[:, :, None] - centres[:, None]
        lacking = (spacing(count) - offsets.norm(dim=-1, keepdim=True)).relu()
        centres += (F.normalize(offsets, dim=-1) * lacking / 2).sum(2)
        centres.clamp_(_EDGE, 1 - _EDGE)
    least, most = _ONE if count == 1 else _SEVERAL
    sizes = least * (most / least) ** torch.rand(_LAYOUTS, 1, 2, generator=generator)

    def along(axis: int, side: int) -> Tensor:
        offsets = (torch.arange(side) + 0.5) / side - centres[..., axis, None]
        return (-0.5 * (offsets / sizes[..., axis, None]).square()).softmax(-1)

    return (along(0, height).mT @ along(1, width) / count).flatten(1).sqrt()
