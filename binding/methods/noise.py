"""Choosing the start noise whose first attention maps are best."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..host.sampling.method import Method, Request
from ..host.sampling.run import Run

Score = Callable[[Tensor], Tensor | None]  # per image (B,), where lower is better; None for none


@dataclass(frozen=True)
class NoiseChosen:
    numbers: list[int]  # per image; 0 is the seed's own
    count: int


@dataclass
class NoiseChoice(Method):
    run: Run
    request: Request
    count: int
    score: Score  # of a latent at the first step

    def start_noise(self, noise: Tensor) -> Tensor:
        run = self.run
        if self.count < 2 or run.mask is not None or not noise.any() or run.latent.any():
            return noise

        def score(candidate: Tensor) -> Tensor | None:
            empty = torch.zeros_like(noise)
            return self.score(
                run.sampling.noise_scaling(run.sigmas[0], candidate, empty, run.is_full)
            )

        chosen, numbers = best_noise(noise, self.count, score)
        if numbers:
            run.record(self.request, NoiseChosen(numbers, self.count))
        return chosen


def candidate(noise: Tensor, number: int) -> Tensor:
    """Each image's own noise in a fixed shuffled order. Number 0 is the noise as it is.

    So candidates follow from the seed alone, whatever the batch that an image is in.
    """
    if number == 0:
        return noise
    order = torch.randperm(noise[0].numel(), generator=torch.Generator().manual_seed(number))
    return noise.flatten(1)[:, order.to(noise.device)].view_as(noise)


def best_noise(noise: Tensor, count: int, score: Score) -> tuple[Tensor, list[int]]:
    """Per image, the first of `count` candidates with the lowest score, and its number."""
    scores = []
    for number in range(count):
        if (found := score(candidate(noise, number))) is None:
            return noise, []
        scores.append(found)
    numbers = torch.stack(scores).nan_to_num(torch.inf).argmin(0).tolist()
    return torch.cat([candidate(noise[i : i + 1], n) for i, n in enumerate(numbers)]), numbers
