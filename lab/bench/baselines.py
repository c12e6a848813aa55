"""Another paper's loss, as a term for the same engine. It never holds."""

import torch
from torch import Tensor

from ...binding.guidance.losses import normalise, pairwise_kl
from ...binding.guidance.objective import Maps, Problem, Term
from ...binding.guidance.targets import Words, spell


def _positions(words: Words) -> list[int]:
    return [position for word in words for position in word.positions]


class SynGen(Term):
    """Rassin et al. 2023: a modifier's map near its noun's, and both far from the other words'."""

    name = "syngen"

    def __init__(self, problem: Problem) -> None:
        targets = problem.targets
        self._pairs = [
            (_positions(targets.entities[entity])[-1], position)
            for entity, words in targets.attributes
            for position in _positions(words)
        ]
        self.aims = [spell(words) for _, words in targets.attributes]
        self._last = max(max(pair) for pair in self._pairs)

    def __call__(self, maps: Maps) -> Tensor:
        attention = maps.attention
        d = pairwise_kl(normalise(attention[..., : self._last + 1].flatten(1, 2).mT))
        total = torch.zeros_like(d[:, 0, 0])
        for noun, modifier in self._pairs:
            rest = [word for word in range(1, self._last + 1) if word not in (noun, modifier)]
            total = total + d[:, noun, modifier] - d[:, [noun, modifier]][..., rest].mean((1, 2))
        return total / len(self._pairs)
