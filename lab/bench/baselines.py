"""Other papers' losses, as terms for the same engine. They never hold."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...binding.guidance.losses import normalise, pairwise_kl
from ...binding.guidance.targets import Words
from ...binding.guidance.terms import Maps, Problem, Term


def _positions(words: Words) -> list[int]:
    return [position for word in words for position in word.positions]


def _endless(loss: Tensor) -> tuple[Tensor, Tensor]:
    return loss, torch.zeros_like(loss, dtype=torch.bool)


class AttendAndExcite(Term):
    """Chefer et al. 2023: raise the peak of the most neglected noun's smoothed map."""

    name = "attend-and-excite"

    def __init__(self, problem: Problem) -> None:
        self._nouns = [_positions(entity)[-1] for entity in problem.targets.entities]
        taps = problem.tensor([-2.0, 0.0, -2.0]).softmax(0)  # 3 taps, sigma 0.5
        self._kernel = torch.outer(taps, taps)[None, None]

    def __call__(self, maps: Maps) -> tuple[Tensor, Tensor]:
        attention = maps.attention
        # The released code drops the start token, and takes a softmax of 100 times the rest.
        sharp = (100 * attention[..., 1:]).softmax(-1)[..., [noun - 1 for noun in self._nouns]]
        nouns = sharp.movedim(-1, 1).flatten(0, 1)[:, None]
        smooth = F.conv2d(F.pad(nouns, (1, 1, 1, 1), mode="reflect"), self._kernel)
        return _endless(1 - smooth.amax((1, 2, 3)).view(len(attention), -1).amin(1))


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
        self._last = max(max(pair) for pair in self._pairs)

    def __call__(self, maps: Maps) -> tuple[Tensor, Tensor]:
        attention = maps.attention
        d = pairwise_kl(normalise(attention[..., : self._last + 1].flatten(1, 2).mT))
        total = torch.zeros_like(d[:, 0, 0])
        for noun, modifier in self._pairs:
            rest = [word for word in range(1, self._last + 1) if word not in (noun, modifier)]
            total = total + d[:, noun, modifier] - d[:, [noun, modifier]][..., rest].mean((1, 2))
        return _endless(total / len(self._pairs))
