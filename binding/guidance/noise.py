"""Choosing the start noise whose first attention maps are best."""

from collections.abc import Callable

import torch
from torch import Tensor


def candidate(noise: Tensor, number: int) -> Tensor:
    """Each image's own noise in a fixed shuffled order. Number 0 is the noise as it is.

    So candidates follow from the seed alone, whatever the batch that an image is in.
    """
    if number == 0:
        return noise
    order = torch.randperm(noise[0].numel(), generator=torch.Generator().manual_seed(number))
    return noise.flatten(1)[:, order.to(noise.device)].view_as(noise)


def best_noise(
    noise: Tensor, count: int, score: Callable[[Tensor], Tensor]
) -> tuple[Tensor, list[int]]:
    """Per image, the first of `count` candidates with the lowest score (B,), and its number."""
    scores = torch.stack([score(candidate(noise, number)) for number in range(count)])
    numbers = scores.nan_to_num(torch.inf).argmin(0).tolist()
    return torch.cat([candidate(noise[i : i + 1], n) for i, n in enumerate(numbers)]), numbers
