"""What a gradient pass keeps in memory, and keeping less."""

import math
from typing import Any

import torch

from ..models.architecture import Architecture, Site
from .weights import compute_dtype

_MARGIN = 1.25


class Footprint:
    """The blocks that a pass runs, up to the last one read, and what they keep."""

    def __init__(self, model: Any, architecture: Architecture, last_read: Site) -> None:
        self._value_bytes = compute_dtype(model).itemsize
        self._blocks = []
        for block in architecture.blocks():
            self._blocks.append(block)
            if last_read.module in block.module.modules():
                break

    def needed(self, shape: torch.Size, frugal: bool) -> int:
        """Bytes for a latent of this shape. A frugal pass holds one image and one block."""
        area = math.prod(shape[2:])
        inputs = [(area * block.density + block.text) * block.width for block in self._blocks]
        kept = [size * block.kept for size, block in zip(inputs, self._blocks, strict=True)]
        values = sum(inputs) + 3 * max(kept) if frugal else shape[0] * (sum(kept) + max(kept))
        return int(_MARGIN * values * self._value_bytes)
