"""What a gradient pass keeps in memory, and keeping less."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules.attention import BasicTransformerBlock
from comfy.ldm.modules.diffusionmodules.openaimodel import Downsample, ResBlock, Upsample
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .families import Family
from .layers import patch_size
from .swap import swapped
from .weights import compute_dtype

# Values kept for the backward pass, per token and channel of a block's input.
_KEPT_BY_RESIDUAL, _KEPT_BY_TRANSFORMER = 6, 30
_TEXT_TOKENS = 512
_MARGIN = 1.25


class Footprint:
    """The blocks that a pass runs, up to the last one read, and what they keep."""

    def __init__(self, model: Any, family: Family, last_read: nn.Module) -> None:
        network = model.diffusion_model
        self._value_bytes = compute_dtype(model).itemsize
        self._text = _TEXT_TOKENS if family.joint_blocks else 0
        # Each block, its tokens per latent position, its width and the values that it keeps.
        self._blocks: list[tuple[nn.Module, float, int, int]] = []
        if family.joint_blocks:
            density = patch_size(network) ** -2
            for block in getattr(network, family.joint_blocks):
                widths = [m.in_features for m in block.modules() if hasattr(m, "in_features")]
                width = max(widths, key=widths.count)
                self._blocks.append((block, density, width, _KEPT_BY_TRANSFORMER))
        else:
            self._blocks += _unet_blocks(network)
        inside = set(last_read.modules())
        del self._blocks[max(i for i, (b, *_) in enumerate(self._blocks) if b in inside) + 1 :]

    def needed(self, shape: torch.Size, frugal: bool) -> int:
        """Bytes for a latent of this shape. A frugal pass holds one image and one block."""
        area = math.prod(shape[2:])
        inputs = [(area * density + self._text) * width for _, density, width, _ in self._blocks]
        kept = [size * block[3] for size, block in zip(inputs, self._blocks, strict=True)]
        values = sum(inputs) + 3 * max(kept) if frugal else shape[0] * (sum(kept) + max(kept))
        return int(_MARGIN * values * self._value_bytes)

    @contextmanager
    def checkpointed(self) -> Iterator[None]:
        """Blocks keep only their inputs, and run again in the backward pass.

        The last block is left as it is, because the forward pass ends inside it.
        """
        with ExitStack() as stack:
            for block, *_ in self._blocks[:-1]:
                stack.enter_context(swapped(vars(block), "forward", partial(_twice, block.forward)))
            yield


def _unet_blocks(network: Any) -> Iterator[tuple[nn.Module, float, int, int]]:
    density = 1.0
    stages = (*network.input_blocks, network.middle_block or nn.Identity(), *network.output_blocks)
    for module in (module for stage in stages for module in stage.modules()):
        if isinstance(module, (Downsample, Upsample)):
            density *= 4 if isinstance(module, Upsample) else 0.25
        elif isinstance(module, ResBlock):
            yield module, density, module.channels, _KEPT_BY_RESIDUAL
        elif isinstance(module, BasicTransformerBlock):
            yield module, density, module.n_heads * module.d_head, _KEPT_BY_TRANSFORMER


def _twice(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The host changes a block's inputs and options in place, so each run gets its own.
    args, kwargs = _snapshot(args, kwargs)

    def run() -> Any:
        positional, named = _snapshot(args, kwargs)
        return forward(*positional, **named)

    return checkpoint(run, use_reentrant=False, preserve_rng_state=False)


def _snapshot(args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def own(value: Any) -> Any:
        if isinstance(value, Tensor) and (value.requires_grad or value.ndim == 3):
            return value.clone()
        return value.copy() if isinstance(value, dict) else value

    return tuple(map(own, args)), {key: own(value) for key, value in kwargs.items()}
