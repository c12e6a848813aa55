"""The step rule: from a gradient to a move of the latent."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

StepRule = Literal["gradient", "length"]

# A safety cap on one update's L2 length, in standard deviations of the current noise.
MAX_LENGTH = 20.0


@dataclass(frozen=True)
class Step:
    rule: StepRule  # "gradient": size is the paper's alpha. "length": size is the L2 length.
    size: float

    def move(self, gradient: Tensor, sigma: Tensor, input_scale: Tensor) -> tuple[Tensor, Tensor]:
        """R-Bind Eq. 1: what to subtract from x, and which images (B,) had a finite gradient.

        The paper steps in z = x * input_scale, the unit-variance latent that the network sees.
        `sigma` and `input_scale` are scalars; each image of the gradient is taken alone.
        """
        flat = gradient.flatten(1).float()
        norm = flat.norm(dim=1, keepdim=True)
        wanted = self.size * (norm / input_scale**2 if self.rule == "gradient" else sigma)
        length = torch.minimum(wanted, MAX_LENGTH * sigma)
        finite = norm.isfinite()
        move = torch.where(finite & (norm > 0), flat / norm * length, 0)
        return move.view_as(gradient).to(gradient.dtype), finite[:, 0]
