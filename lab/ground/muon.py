"""The Muon optimiser (Jordan et al., 2024), which trains these small models in fewer steps.

torch.optim.Muon orthogonalises in bf16, which is very slow on a CPU without bf16 units.
"""

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95


def orthogonalise(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps towards the nearest matrix whose singular values are all 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
    return x


class Muon:
    """Muon for the inner weight matrices, Adam for everything else."""

    def __init__(self, model: nn.Module) -> None:
        named = dict(model.named_parameters())
        inner = {
            n for n, p in named.items() if p.ndim > 1 and "embed" not in n and "adaLN" not in n
        }
        self._velocities = [(p, torch.zeros_like(p)) for n, p in named.items() if n in inner]
        rest = [p for n, p in named.items() if n not in inner]
        self._adam = torch.optim.Adam(rest, betas=(0.9, 0.99), fused=True)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self._adam.param_groups[0]["lr"] = rate / 2
        self._adam.step()
        for weight, velocity in self._velocities:
            if weight.grad is not None:
                velocity.lerp_(weight.grad, 1 - _MOMENTUM)
                update = orthogonalise(weight.grad.lerp(velocity, _MOMENTUM).flatten(1))
                weight.sub_(update.reshape_as(weight), alpha=rate * 0.2 * max(update.shape) ** 0.5)
