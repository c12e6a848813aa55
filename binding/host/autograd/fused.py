"""Calls with no backward, which Anima, Cosmos, JoyImage and Flux.3 make even in training."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.ops
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..swap import swapped
from .weights import recomputed


@contextmanager
def unfused() -> Iterator[None]:
    """Puts comfy-kitchen's own PyTorch versions in their place. Older hosts have no kitchen."""
    with ExitStack() as stack:
        if kitchen := sys.modules.get("comfy_kitchen"):
            for name in {"rms_rope", "rms_rope_split_half"} & vars(kitchen).keys():
                plain = partial(_with_copies, getattr(kitchen.backends.eager, name))
                stack.enter_context(swapped(vars(kitchen), name, plain))
            # Their callers fetch the norms' weights themselves, into the host's inference buffers.
            for name in ("cast_bias_weight", "uncast_bias_weight"):
                fetch = torch.inference_mode()(getattr(comfy.ops, name))
                stack.enter_context(swapped(vars(comfy.ops), name, fetch))
        if flux3 := sys.modules.get("comfy.ldm.flux3.model"):
            stack.enter_context(swapped(vars(flux3), "torch", _Torch()))
        yield


class _Torch:
    """PyTorch, for a network that joins its tokens with `out=`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def cat(tensors: list[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
        joined = torch.cat(tensors, dim)
        return joined if out is None else out.copy_(joined)


def _with_copies(function: Callable[..., Any], q: Tensor, k: Tensor, *rest: Any) -> Any:
    """The host takes the weights back after the call."""
    return recomputed(function, q, k, *tree_map_only(Tensor, lambda x: x.detach().clone(), rest))
