"""The taps that bring per-subject LoRAs into one model call.

Shapes: B batch, L LoRAs, M subjects whose LoRAs have a region, h x w positions, T text tokens.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ...guidance.bias import Bias
from ...guidance.regions import resized
from ..attention.attending import Attention, Blend
from ..attention.calls import ModelCall
from ..attention.reaching import uncached
from ..attention.taps import Tap
from ..swap import swapped
from .layers import Additions
from .positions import Positions, Reach

# The weights (t, L) of a text other than the call's, while another tap has a site project it.
OtherText = Callable[[], Tensor | None]


class Adding(Tap):
    """Adds the LoRAs to the layers' outputs."""

    def __init__(self, call: ModelCall, additions: Additions, reach: Reach, other: OtherText):
        self._network, self._additions, self._other = call.architecture.network, additions, other
        self._positions = Positions(call, reach)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._additions.added(self._network, self._weights), uncached(self._network):
            yield
        self._additions.without_positions |= self._positions.without

    def _weights(self, layer: str, shape: torch.Size, loras: tuple[int, ...]) -> Tensor:
        if (other := self._other()) is None:
            return self._positions(layer, shape, loras)
        return self._positions.of(other, loras)


class Rereading(Tap):
    """In a cross-attention, each region reads the whole text as its own LoRAs would have it.

    These models keep much of a LoRA in the start token and the padding, which no subject owns.
    """

    def __init__(
        self, call: ModelCall, adding: Adding, texts: Tensor, weights: Tensor, inside: Tensor
    ) -> None:
        """`texts` is (1 + M, B, T, C) and `weights` (1 + M, B, T, L): the call's own, and then
        each region's. `inside` is (B, M, h, w)."""
        self.changes, self._adding = set(call.architecture.sites), adding
        # Other patches of the text must keep their effect, which takes one more projection.
        self._first = 0 if call.options.get("patches", {}).get("attn2_patch") else 1
        self._texts, self._weights = (torch.cat([*x[self._first :]], 1) for x in (texts, weights))
        self._tokens = texts.shape[2]
        self._inside = cache(lambda grid: resized(inside, grid).flatten(2)[..., None].unbind(1))

    def change(self, attention: Attention) -> Attention:
        with swapped(vars(self._adding), "_other", lambda: self._weights):
            k, v = (
                attention.projected(self._texts, layer).split(self._tokens, 2)
                for layer in ("to_k", "to_v")
            )
        if self._first == 0:
            k, v = (
                [x - made[0] + own for x in made[1:]]
                for made, own in ((k, attention.k), (v, attention.v))
            )
        # The subjects' own encodings have taken the place of a part of the text.
        left = 1 - sum(mixture.total for _, mixture in attention.others)
        inside = (left * share for share in self._inside(attention.layout.grid))
        return replace(attention, blends=(*attention.blends, *map(Blend, k, v, inside)))


class Shielding(Tap):
    """Keeps words that carry a LoRA out of the other regions to the end, when faces are drawn."""

    def __init__(self, call: ModelCall, gains: Tensor, words: Tensor) -> None:
        """`gains` is (B, M, h, w), and `words` (M, T)."""
        self.changes, words = set(call.architecture.sites), words.expand(len(gains), -1, -1)
        self._bias = cache(lambda grid: Bias(resized(gains, grid).flatten(2), words))

    def change(self, attention: Attention) -> Attention:
        return attention.biased(self._bias(attention.layout.grid))
