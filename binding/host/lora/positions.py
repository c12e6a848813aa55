"""Which of a layer's positions are text, and which are which part of the picture.

A layer does not say what it is given, so that is told from its name and its output's shape.
Shapes: B batch, L LoRAs, h x w positions, T text tokens.
"""

import math
import re
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...guidance.regions import resized
from ..attention.calls import ModelCall

_READS_TEXT = re.compile(
    r"txt|text|cap_|caption|(?<!img_)instruct|add_._proj|to_add_out|cond_seq|llm_cond|y_embedder"
    r"|\.w1[qkvo]$|mlpC|_y\b|(attn2|cross_attn|cross_attention)\.(to_[kv]|[kv]_proj)"
)
READS_REFERENCES = re.compile("image_cond|ref_latent|ref_image")


class Reach(NamedTuple):
    """How much each LoRA counts in one model call."""

    image: Tensor  # (B, L, h, w)
    text: Tensor  # (B, L, T)
    rest: Tensor  # (B, L): for padding, reference images and layers without positions


class Positions:
    def __init__(self, call: ModelCall, reach: Reach) -> None:
        self._call, self._reach = call, reach
        self._known: dict[tuple[bool, torch.Size, tuple[int, ...]], tuple[Tensor, bool]] = {}
        self._columns: dict[tuple[int, ...], Tensor] = {}
        self.without: set[str] = set()  # the layers that have no positions

    def __call__(self, layer: str, shape: torch.Size, loras: tuple[int, ...]) -> Tensor:
        if READS_REFERENCES.search(layer):  # which may be as large as the picture
            self.without.add(layer)
            return self.of(self._rest(shape), loras)
        key = (bool(_READS_TEXT.search(layer)), shape, loras)
        if key not in self._known:
            found = self._text(shape) if key[0] else self._image(shape)
            weights = self._rest(shape) if found is None else found
            self._known[key] = self.of(weights, loras), found is None
        weights, has_none = self._known[key]
        if has_none:
            self.without.add(layer)
        return weights

    def of(self, weights: Tensor, loras: tuple[int, ...]) -> Tensor:
        """Some LoRAs' columns of weights (..., L)."""
        if loras not in self._columns:  # indexing with a list would wait for the device each time
            self._columns[loras] = torch.tensor(loras, device=weights.device)
        return weights.index_select(-1, self._columns[loras])

    def _rest(self, shape: torch.Size) -> Tensor:
        rest = self._reach.rest
        rows = rest if shape[0] == len(rest) else rest.mean(0, keepdim=True)
        return rows.view(len(rows), *[1] * (len(shape) - 1), -1)

    def _text(self, shape: torch.Size) -> Tensor | None:
        text = self._reach.text.mT
        batch, tokens, _ = text.shape
        if shape[:2] == (batch, tokens):
            return text.view(batch, tokens, *[1] * (len(shape) - 2), -1)
        if shape == (batch, tokens / 2):  # NegPip has each token twice
            return text[:, ::2]
        if shape[0] == batch * tokens:  # Krea 2 first joins each token's layers
            return text.reshape(shape[0], *[1] * (len(shape) - 1), -1)
        if len(shape) == 2 and shape[0] == batch and shape[1] > tokens and self._joint is not None:
            return self._joint[0][:, : shape[1]] if shape[1] <= self._joint[0].shape[1] else None
        return None

    def _image(self, shape: torch.Size) -> Tensor | None:
        if self._joint is not None and shape[0] > len(self._reach.image):  # a row for each patch
            patches = self._joint[0][:, self._joint[1]].flatten(0, 1)
            fits = shape[0] == len(patches)
            return patches.view(shape[0], *[1] * (len(shape) - 1), -1) if fits else None
        if shape[0] != len(self._reach.image) or math.prod(shape[1:]) == 1:
            return None
        if len(shape) > 2:
            return self._on(shape[-2:]).view(shape[0], *[1] * (len(shape) - 3), *shape[-2:], -1)
        if self._joint is None:
            grid = _grid_of(shape[1], self._call.inputs.size)
            return grid and self._on(grid).flatten(1, 2)
        (joint, image), length = self._joint, shape[1]
        if image.stop - image.start <= length <= joint.shape[1]:
            start = min(image.start, joint.shape[1] - length)
            return joint[:, start : start + length]
        return None

    def _on(self, grid: tuple[int, ...]) -> Tensor:
        return resized(self._reach.image, (grid[0], grid[1])).movedim(1, -1).contiguous()

    @cached_property
    def _joint(self) -> tuple[Tensor, slice] | None:
        """The weights (B, N, L) over a joint attention's sequence, and where the image lies."""
        call, reach = self._call, self._reach
        if call.architecture.is_cross:
            return None
        layout = call.architecture.layout(call.inputs, call.options)
        length, cells = layout.lengths[1] + layout.references, math.prod(layout.grid)
        image = slice(length - cells, length) if layout.is_causal else layout.image
        joint = reach.rest[:, None].repeat(1, length, 1)
        joint[:, layout.text], joint[:, image] = reach.text.mT, self._on(layout.grid).flatten(1, 2)
        return joint, image


def _grid_of(count: int, size: tuple[int, int]) -> tuple[int, int] | None:
    """The grid of so many positions that has the latent's proportions, up to rounding."""
    rows = math.sqrt(count * size[0] / size[1])
    grids = [(h, count // h) for h in range(max(int(rows) - 2, 1), int(rows) + 4) if count % h == 0]
    error, grid = min(
        ((abs(h * size[1] - w * size[0]), (h, w)) for h, w in grids), default=(0, None)
    )
    return grid if error < max(size) else None
