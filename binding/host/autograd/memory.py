"""What a gradient pass keeps in memory, and keeping less."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..attention.reading import Call, Forward
from ..models.architecture import Architecture, Site
from ..state import Snapshot
from ..swap import swapped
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

    def checkpointed(self, forward: Forward, call: Call) -> Any:
        """A forward pass whose blocks keep only their inputs, and run again in the backward pass.

        The last block is left as it is, because the forward pass ends inside it.
        """
        with ExitStack() as stack:
            for block, *_ in self._blocks[:-1]:
                twice = partial(_twice, block.forward, forward.snapshot)
                stack.enter_context(swapped(vars(block), "forward", twice))
            return forward.run(call)


def _twice(
    forward: Callable[..., Any], snapshot: Callable[[], Snapshot], /, *args: Any, **kwargs: Any
) -> Any:
    # The host changes a block's inputs and options in place, so each run gets its own. Both runs
    # must also find the same random numbers, and the same caches in the patches.
    (args, kwargs), state = _copied(args, kwargs), snapshot()

    def run() -> Any:
        state.restore()
        positional, named = _copied(args, kwargs)
        return forward(*positional, **named)

    return checkpoint(run, use_reentrant=False, preserve_rng_state=False)


def _copied(args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def own(value: Any) -> Any:
        if isinstance(value, Tensor) and (value.requires_grad or value.ndim == 3):
            return value.clone()
        return value.copy() if isinstance(value, dict) else value

    return tuple(map(own, args)), {key: own(value) for key, value in kwargs.items()}
