"""One call of the model, and which rows of its batch are whose."""

from dataclasses import dataclass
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

    @property
    def inputs(self) -> Inputs:
        size, tokens = (self.x.shape[-2], self.x.shape[-1]), self.c["c_crossattn"].shape[1]
        return Inputs(len(self.x), size, tokens, bool(self.c.get("ref_latents")))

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
        length, tokens = cond["cross_attn"].shape[1], self.inputs.tokens
        values = F.pad(values, (offset, length - offset - values.shape[-1]))
        if self.pads_left and tokens >= length:
            return F.pad(values, (tokens - length, 0))
        return None if tokens % length else values.tile(tokens // length)
