"""R-Bind's three published losses. They treat all entities alike, and never hold."""

from torch import Tensor

from . import losses
from .objective import Maps, Problem, Term
from .targets import folded, spell


class Focus(Term):
    name = "focus"

    def __init__(self, problem: Problem) -> None:
        self.aims = [*map(spell, problem.targets.entities)]

    def __call__(self, maps: Maps) -> Tensor:
        return losses.focus_loss(maps.attention, maps.groups[:, : len(self.aims)])


class Attribute(Term):
    name = "attribute"

    def __init__(self, problem: Problem) -> None:
        self.aims = [f"{problem.name(e)}: {spell(a)}" for e, a in problem.targets.attributes]
        if self.aims:
            e, a = zip(*problem.targets.attributes, strict=True)
            others = problem.differ(e, [frozenset(folded(words)) for words in a])
            self._pairs = (problem.tensor(e), problem.whole(a), problem.each_word(a), others)

    def __call__(self, maps: Maps) -> Tensor:
        return losses.attribute_losses(maps.distances, *self._pairs).sum(1)


class Relation(Term):
    name = "relation"

    def __init__(self, problem: Problem) -> None:
        relations = problem.targets.relations
        self.aims = [problem.triple(s, words, o) for s, words, o, _ in relations]
        if self.aims:
            e1, r, e2, _ = zip(*relations, strict=True)
            self._ends = (problem.tensor(e1), problem.whole(r), problem.tensor(e2))
            self._rest = (problem.each_word(r), problem.differ(e1, [*map(folded, r)], e2))

    def __call__(self, maps: Maps) -> Tensor:
        return losses.relation_losses(maps.distances, *self._ends, *self._rest).sum(1)


PAPER_TERMS = (Focus, Attribute, Relation)
