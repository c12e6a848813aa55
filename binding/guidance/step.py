"""The step rule: from a gradient to a move of the latent."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

StepRule = Literal["gradient", "length", "percent"]

# A safety cap on the L2 length of a "gradient" or "length" update, in deviations of the noise.
MAX_LENGTH = 20.0


@dataclass(frozen=True)
class Step:
    """`size` is the paper's alpha, an L2 length, or a percentage of the noise per element."""

    rule: StepRule
    size: float
    stops: float = 0.0  # if not 0, a move goes at most so many times the way to a loss of 0

    def move(
        self, gradient: Tensor, loss: Tensor, sigma: Tensor, input_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """R-Bind Eq. 1: what to subtract from x, and which images (B,) had a finite gradient.

        The paper steps in z = x * input_scale, the unit-variance latent that the network sees.
        `sigma` and `input_scale` are scalars; each image of the gradient is taken alone.
        """
        flat = gradient.flatten(1).float()
        norm = flat.norm(dim=1, keepdim=True)
        if self.rule == "percent":
            length = self.size / 100 * sigma * flat.shape[1] ** 0.5
        else:
            wanted = self.size * (norm / input_scale**2 if self.rule == "gradient" else sigma)
            length = torch.minimum(wanted, MAX_LENGTH * sigma)
        if self.stops:
            length = torch.minimum(length, self.stops * loss[:, None] / norm)
        finite = norm.isfinite()
        move = torch.where(finite & (norm > 0), flat / norm * length, 0)
        return move.view_as(gradient).to(gradient.dtype), finite[:, 0]


COMMON_STEP = Step("percent", 2.0)
