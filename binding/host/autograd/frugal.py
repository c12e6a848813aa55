"""The small path: blocks keep only their inputs, and run again in the backward pass."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..attention.reading import Call, Forward
from ..state import Snapshot
from ..swap import swapped
from .weights import recomputed


def checkpointed(blocks: Sequence[nn.Module], forward: Forward, call: Call) -> Any:
    """The last block is left as it is, because the forward pass ends inside it."""
    with ExitStack() as stack:
        for block in blocks[:-1]:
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

    return recomputed(run)


def _copied(args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def own(value: Any) -> Any:
        if isinstance(value, Tensor) and (value.requires_grad or value.ndim == 3):
            return value.clone()
        return value.copy() if isinstance(value, dict) else value

    return tuple(map(own, args)), {key: own(value) for key, value in kwargs.items()}
