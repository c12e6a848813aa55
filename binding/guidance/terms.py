"""The named losses that R-Bind lowers. Settings, plot and report follow from TERMS.

Shapes: B batch, h x w = I image positions, T text tokens, N groups of tokens.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import losses
from .targets import Targets, Words


class Problem:
    """What the terms are asked to bind. They name the groups of tokens whose maps they need."""

    def __init__(
        self, targets: Targets, device: torch.device, enough: float, is_directed: bool
    ) -> None:
        self.targets, self.device, self.enough = targets, device, enough
        self.groups: list[Words] = list(targets.entities)
        # A relation with a direction gets that term in place of Eq. 13.
        self.placed = [r for r in targets.relations if is_directed and r.direction]
        self.unplaced = [r for r in targets.relations if r not in self.placed]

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
    entity_count: int

    @property
    def entities(self) -> Tensor:
        return self.groups[:, : self.entity_count]

    @cached_property
    def distances(self) -> Tensor:
        return losses.pairwise_kl(losses.normalise(self.groups))


class Term:
    """A named loss. Everything that the image does not change is done when it is made."""

    name: ClassVar[str]
    purpose: ClassVar[str]  # for the tooltip of its weight
    is_needed = True  # false if the problem has nothing for it

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def __call__(self, maps: Maps) -> tuple[Tensor, Tensor]:
        """Each image's loss (B,), and whether the term holds for it (B,)."""
        raise NotImplementedError

    def bounded(self, each: Tensor) -> tuple[Tensor, Tensor]:
        """From a loss per binding (B, n). A binding that holds is pushed no further."""
        return each.clamp_min(-self.problem.enough).sum(1), (each < -self.problem.enough).all(1)


class Focus(Term):
    name = "focus"
    purpose = "Makes every object appear, each in a place of its own."

    def __init__(self, problem: Problem) -> None:
        """It has no end of its own: it holds if every entity has another term to go by."""
        targets = problem.targets
        bound = {e for e, _ in targets.attributes} | {e for r in targets.relations for e in r[::2]}
        self._holds = problem.enough < math.inf and len(bound) == len(targets.entities)

    def __call__(self, maps: Maps) -> tuple[Tensor, Tensor]:
        loss = losses.focus_loss(maps.attention, maps.entities)
        return loss, torch.full_like(loss, self._holds, dtype=torch.bool)


class Attribute(Term):
    name = "attribute"
    purpose = "Draws each attribute to its object and away from the others."

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.is_needed = bool(problem.targets.attributes)
        if self.is_needed:
            e, a = zip(*problem.targets.attributes, strict=True)
            others = problem.differ(e, [frozenset(_lower(words)) for words in a])
            self._pairs = (problem.tensor(e), problem.whole(a), problem.each_word(a), others)

    def __call__(self, maps: Maps) -> tuple[Tensor, Tensor]:
        return self.bounded(losses.attribute_losses(maps.distances, *self._pairs))


class Relation(Term):
    name = "relation"
    purpose = "Draws a relation's words to both objects and keeps the two apart."

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.is_needed = bool(problem.unplaced)
        if self.is_needed:
            e1, r, e2, _ = zip(*problem.unplaced, strict=True)
            self._ends = (problem.tensor(e1), problem.whole(r), problem.tensor(e2))
            self._rest = (problem.each_word(r), problem.differ(e1, [*map(_lower, r)], e2))

    def __call__(self, maps: Maps) -> tuple[Tensor, Tensor]:
        return self.bounded(losses.relation_losses(maps.distances, *self._ends, *self._rest))


class Direction(Term):
    name = "direction"
    purpose = "Makes left, right, above and below hold. Not used by the paper preset."

    def __init__(self, problem: Problem) -> None:
        self.is_needed = bool(problem.placed)
        if self.is_needed:
            e1, _, e2, ways = zip(*problem.placed, strict=True)
            self._ways = (problem.tensor(e1), problem.tensor(e2), problem.tensor(ways))

    def __call__(self, maps: Maps) -> tuple[Tensor, Tensor]:
        centres = losses.centres(maps.entities.unflatten(-1, maps.attention.shape[1:3]))
        each = losses.direction_losses(centres, *self._ways)
        return each.sum(1), (each == 0).all(1)


PAPER_TERMS = (Focus, Attribute, Relation)
TERMS: tuple[type[Term], ...] = (*PAPER_TERMS, Direction)  # a new one goes last


class Losses:
    """Some terms, for one set of targets. The defaults give the paper's losses."""

    def __init__(
        self,
        targets: Targets,
        tokens: int,
        device: torch.device,
        terms: Sequence[type[Term]] = PAPER_TERMS,
        enough: float = math.inf,
    ) -> None:
        problem = Problem(targets, device, enough, Direction in terms)
        self._terms, self._entities = [term(problem) for term in terms], len(targets.entities)
        members = torch.zeros(len(problem.groups), tokens)
        for row, words in zip(members, problem.groups, strict=True):
            row[[position for word in words for position in word.positions]] = 1
        self._members = members.to(device)

    def __call__(self, attention: Tensor) -> Tensor:
        """A loss per term (B, n). An image for which they all hold gets no gradient."""
        members = self._members.to(attention.dtype)
        groups = (members / members.sum(1, keepdim=True)) @ attention.flatten(1, 2).mT
        maps, zero = Maps(attention, groups, self._entities), attention.new_zeros(len(attention))
        found = [term(maps) if term.is_needed else (zero, zero == 0) for term in self._terms]
        values, holds = (torch.stack(column, 1) for column in zip(*found, strict=True))
        return torch.where(holds.all(1, keepdim=True), values.detach(), values)


def _lower(words: Words) -> tuple[str, ...]:
    return tuple(word.text.lower() for word in words)
