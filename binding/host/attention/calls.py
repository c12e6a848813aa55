"""One call of the model, and which rows of its batch are whose."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ..models.architecture import Architecture, Inputs
from ..types import Cond, Options


@dataclass(frozen=True)
class ModelCall:
    architecture: Architecture
    x: Tensor
    sigma: Tensor
    c: dict[str, Any]  # the model's other arguments
    pads_left: bool = False
    is_aside: bool = False  # made by a method, not by the sampler: it must leave no state

    @property
    def options(self) -> Options:
        return self.c["transformer_options"]

    @cached_property
    def inputs(self) -> Inputs:
        size, tokens = (self.x.shape[-2], self.x.shape[-1]), self.architecture.tokens(self.c)
        return Inputs(len(self.x), size, tokens, self.c)

    @cached_property
    def is_paired(self) -> bool:
        """Whether the text has each token twice, as NegPip encodes it: a key, then a value."""
        text = self.c["c_crossattn"].abs()
        return text[:, ::2].equal(text[:, 1::2])

    def rows_of(self, cond: Cond) -> slice | None:
        """The batch has one equal chunk per cond, in no fixed order."""
        uuids = self.options.get("uuids", [])
        if cond["uuid"] not in uuids:
            return None
        chunk, rows = uuids.index(cond["uuid"]), len(self.x) // len(uuids)
        return slice(chunk * rows, (chunk + 1) * rows)

    def over_text(self, cond: Cond, values: Tensor, offset: int) -> Tensor | None:
        """Values (..., t) for a cond's tokens from `offset`, as values (..., T) for the call's.

        The host pads some contexts, and repeats those of unequal length to a common multiple.
        None if the call's text is neither.
        """
        own = {key: part.cond for key, part in cond["model_conds"].items()}
        length, tokens = self.architecture.tokens(own), self.inputs.tokens
        offset += length - cond["cross_attn"].shape[1] if self.pads_left else 0
        values = F.pad(values, (offset, length - offset - values.shape[-1]))
        return None if tokens % length else values.tile(tokens // length)
