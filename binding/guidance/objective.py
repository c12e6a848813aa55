"""What a term is, and the sum of some terms.

Shapes: B batch, h x w = I image positions, T text tokens, N groups of tokens.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from . import losses
from .cast import marks_of
from .targets import Targets, Words, spell


class Problem:
    """What the terms are asked to bind. They name the groups of tokens whose maps they need."""

    def __init__(self, targets: Targets, device: torch.device) -> None:
        self.targets, self.device = targets, device
        self.groups: list[Words] = list(targets.entities)

    def name(self, entity: int) -> str:
        return spell(self.targets.entities[entity])

    def triple(self, first: int, words: Words, second: int) -> str:
        return f"{self.name(first)} > {spell(words)} > {self.name(second)}"

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def whole(self, phrases: Sequence[Words]) -> Tensor:
        """A group per phrase."""
        return self.tensor([*map(self._group, phrases)])

    def each_word(self, phrases: Sequence[Words]) -> Tensor:
        """A row of groups per phrase. Repeating the last word leaves the maximum as it is."""
        rows = [[self._group((word,)) for word in words] for words in phrases]
        return self.tensor([row + row[-1:] * (max(map(len, rows)) - len(row)) for row in rows])

    def differ(self, *columns: Sequence[Hashable]) -> Tensor:
        """Which rows differ in every column."""
        codes = self.tensor([[column.index(value) for value in column] for column in columns])
        return (codes[:, :, None] != codes[:, None]).all(0)

    def _group(self, words: Words) -> int:
        self.groups.append(words)
        return len(self.groups) - 1


@dataclass
class Maps:
    attention: Tensor  # (B, h, w, T)
    groups: Tensor  # (B, N, I); the first are the entities'

    @cached_property
    def spread(self) -> Tensor:
        """Each group's map as a distribution (B, N, h, w)."""
        return losses.normalise(self.groups).unflatten(-1, self.attention.shape[1:3])

    @cached_property
    def distances(self) -> Tensor:
        return losses.pairwise_kl(self.spread.flatten(2))


class Term:
    """A named loss. Everything that the image does not change is done when it is made."""

    name: ClassVar[str]
    purpose: ClassVar[str]  # for the tooltip of its weight
    aims: Sequence[str]  # what it binds, in the prompt's words; none if there is nothing for it

    def __init__(self, problem: Problem) -> None:
        raise NotImplementedError

    def __call__(self, maps: Maps) -> Tensor:
        """Each image's loss (B,). A term that can hold is then 0, and has no gradient."""
        raise NotImplementedError


class Loss(NamedTuple):
    total: Tensor  # (B,), weighted
    parts: Tensor  # (B, terms)


class Objective:
    """The terms that have a weight and something to do, for one set of targets."""

    def __init__(
        self,
        targets: Targets,
        terms: Sequence[type[Term]],
        weights: Mapping[str, float],
        device: torch.device,
    ) -> None:
        with torch.inference_mode(False):  # autograd will save these tensors
            problem = Problem(targets, device)
            made = (term(problem) for term in terms if weights.get(term.name, 1))
            self.terms = [term for term in made if term.aims]
            self.weights = problem.tensor([float(weights.get(t.name, 1)) for t in self.terms])
            rows = [[p for word in words for p in word.positions] for words in problem.groups]
            self._members = marks_of(rows).to(device)

    def __call__(self, attention: Tensor) -> Loss:
        """From attention (B, h, w, T)."""
        members = self._members.to(attention.dtype)
        tokens = attention[..., : members.shape[1]].flatten(1, 2)
        maps = Maps(attention, (members / members.sum(1, keepdim=True)) @ tokens.mT)
        parts = torch.stack([term(maps) for term in self.terms], 1)
        return Loss(parts @ self.weights.to(parts.dtype), parts)
