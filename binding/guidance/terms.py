"""The terms of every preset but the paper's. Settings, plot and report follow from TERMS.

They work on subjects and their parts, never on the scene. Each is 0 once it holds.
Shapes: B batch, h x w = I image positions, S subjects, n bindings.
"""

import re
from itertools import combinations

import torch
from torch import Tensor

from . import layouts, losses
from .objective import Maps, Problem, Term
from .targets import Relation as Triple
from .targets import Targets, Words, folded, spell

# Where the terms hold.
_MISFIT = 0.05  # of a map and its blobs
_TOGETHER, _APART = 1.0, 2.5  # KL distances: of an attribute from its noun, and from the rivals
_INSIDE = 0.7  # the share of a part's attention that is its owner's
_TOUCHING = 0.2  # the sideways distance of two subjects, as a share of the width
_SCALE = 10.0  # of the terms that are shares, to match those that are KL distances
_WAYS = {(0, -1): "to the left", (0, 1): "to the right", (-1, 0): "above", (1, 0): "below"}
_CONTACT = re.compile(
    r"\b(?:rid(?:e|ing)|hug(?!e)|embrac|kiss|cuddl|carr[yi]|cradl|wrestl|piggyback)\w*(?: on)?$"
)


def _subjects(targets: Targets) -> list[int]:
    return sorted(set(targets.owners.values()))


def _unique(targets: Targets) -> list[int]:
    """The subjects that attention can find. A noun that is used for another looks at both."""
    return [
        subject
        for subject in _subjects(targets)
        if {*map(targets.owners.get, _users(targets, targets.entities[subject]))} == {subject}
    ]


def _guided(targets: Targets) -> list[int]:
    """A single subject has nobody to be mixed up with."""
    return _unique(targets) if len(_subjects(targets)) > 1 else []


def _between_subjects(targets: Targets) -> list[Triple]:
    guided = _guided(targets)
    return [r for r in targets.relations if r.subject in guided and r.object in guided]


def _users(targets: Targets, words: Words) -> set[int]:
    """The entities that any of these words names or describes, wherever it is written."""
    named = (*enumerate(targets.entities), *targets.attributes)
    return {entity for entity, other in named if {*folded(words)} & {*folded(other)}}


def _miscounted(maps: Maps, counts: dict[int, int]) -> Tensor:
    each = [layouts.misfit(maps.spread[:, entity], count) for entity, count in counts.items()]
    return _SCALE * (torch.stack(each) - _MISFIT).relu().sum(0)


class Focus(Term):
    name = "focus"
    purpose = "Draws each subject towards one place of its own."

    def __init__(self, problem: Problem) -> None:
        targets, count = problem.targets, len(_subjects(problem.targets))
        single = [e for e in _guided(targets) if e not in targets.counts]
        self.aims = [f"one {problem.name(entity)}" for entity in single]
        self._counts = dict.fromkeys(single, 1)
        related = [{r.subject, r.object} for r in targets.relations]
        free = [entity for entity in single if entity not in targets.placed]
        pairs = [pair for pair in combinations(free, 2) if {*pair} not in related]
        self._pairs = problem.tensor(pairs).long().view(-1, 2)
        # Figures with parts stand in one row. Plain objects may lie anywhere.
        self._spacing = layouts.spacing(max(count, 1), in_one_row=len(targets.owners) > count)

    def __call__(self, maps: Maps) -> Tensor:
        first, second = losses.centres(maps.spread)[:, self._pairs].unbind(2)
        near = (self._spacing - (first - second).norm(dim=-1)).relu().sum(1)
        return _miscounted(maps, self._counts) + _SCALE * near


class Attribute(Term):
    name = "attribute"
    purpose = "Draws each attribute to what it describes, and away from the other subjects."

    def __init__(self, problem: Problem) -> None:
        targets, guided = problem.targets, _guided(problem.targets)
        own = [(e, a) for e, a in targets.attributes if targets.owners.get(e) in guided]
        self.aims = [f"{problem.name(e)}: {spell(a)}" for e, a in own]
        if not own:
            return
        e, a = zip(*own, strict=True)
        users = [(_users(targets, targets.entities[i]), _users(targets, words)) for i, words in own]
        self._rivals = problem.differ([targets.owners[i] for i in e]) & problem.tensor(
            [[(n | w).isdisjoint(m | v) for m, v in users] for n, w in users]
        )
        # A word that several things share covers more than this one: it need only cover it.
        self._inward = problem.tensor([(1 + (len(n) > 1) - (len(w) > 1)) / 2 for n, w in users])
        self._groups = (problem.tensor(e), problem.whole(a), problem.each_word(a))

    def __call__(self, maps: Maps) -> Tensor:
        e, a, words = self._groups
        spread = maps.spread.flatten(2)
        noun, word = spread[:, e, None], spread[:, words]
        inward = self._inward[:, None]
        together = inward * losses.kl(word, noun) + (1 - inward) * losses.kl(noun, word)
        apart = losses.apart(maps.distances, self._rivals, (e, e), (e, a), (a, e), (a, a))
        near = (_APART - apart).relu() * self._rivals.any(1)
        return ((together.amax(2) - _TOGETHER).relu() + near).mean(1)


class Relation(Term):
    name = "relation"
    purpose = "Draws subjects together that hug, ride or carry each other."

    def __init__(self, problem: Problem) -> None:
        touching = [
            (s, words, o)
            for s, words, o, way in _between_subjects(problem.targets)
            if not way and _CONTACT.search(spell(words).lower())
        ]
        self.aims = [f"{problem.triple(*relation)} (together)" for relation in touching]
        self._ends = problem.tensor([(s, o) for s, _, o in touching])

    def __call__(self, maps: Maps) -> Tensor:
        first, second = losses.centres(maps.spread[:, self._ends])[..., 1].unbind(2)
        return _SCALE * ((first - second).abs() - _TOUCHING).relu().sum(1)


class Direction(Term):
    name = "direction"
    purpose = "Draws two subjects to the sides that left, right, above or below asks for."

    def __init__(self, problem: Problem) -> None:
        fixed = problem.targets.placed
        directed = [
            (s, words, o, way)
            for s, words, o, way in _between_subjects(problem.targets)
            if way and not {s, o} & fixed
        ]
        self.aims = [f"{problem.triple(s, r, o)} ({_WAYS[way]})" for s, r, o, way in directed]
        if directed:
            e1, _, e2, ways = zip(*directed, strict=True)
            self._ways = (problem.tensor(e1), problem.tensor(e2), problem.tensor(ways))

    def __call__(self, maps: Maps) -> Tensor:
        return losses.direction_losses(losses.centres(maps.spread), *self._ways).sum(1)


class Part(Term):
    name = "part"
    purpose = "Draws hair, clothes and other parts, with their colours, to their owner."

    def __init__(self, problem: Problem) -> None:
        targets = problem.targets
        subjects, guided = _subjects(targets), _guided(targets)
        parts = {e: o for e, o in sorted(targets.owners.items()) if e != o and o in guided}
        self.aims = [f"{problem.name(e)} on {problem.name(owner)}" for e, owner in parts.items()]
        phrases = (*enumerate(targets.entities), *targets.attributes)
        named = [(entity, words) for entity, words in phrases if entity in parts]

        def may_wear(entity: int, words: Words) -> list[bool]:
            """Subjects that touch, or lie one above the other, share their columns."""
            owners = {targets.owners.get(user) for user in _users(targets, words)}
            for s, _, o, way in targets.relations:
                if parts[entity] in (s, o) and not (way and way[1]):
                    owners |= {s, o}
            return [subject in owners for subject in subjects] + [None in owners]

        if parts:
            self._allowed = problem.tensor([may_wear(*pair) for pair in named])
            self._groups = problem.whole([words for _, words in named])
            self._subjects = problem.tensor(subjects)

    def __call__(self, maps: Maps) -> Tensor:
        zones = losses.zones(maps.spread[:, self._subjects].detach()).flatten(2)
        mass = losses.normalise(maps.spread[:, self._groups].flatten(2).square())
        inside = (mass @ zones.mT * self._allowed).sum(2)
        return _SCALE * (_INSIDE - inside).relu().mean(1)


class Count(Term):
    name = "count"
    purpose = f"Aims at as many of a subject as the prompt says, up to {layouts.MAX_COUNT}."

    def __init__(self, problem: Problem) -> None:
        stated = {e: problem.targets.counts.get(e) for e in _unique(problem.targets)}
        self._counts = {e: n for e, n in stated.items() if n and n <= layouts.MAX_COUNT}
        self.aims = [f"{count} {problem.name(entity)}" for entity, count in self._counts.items()]

    def __call__(self, maps: Maps) -> Tensor:
        return _miscounted(maps, self._counts)


# A new one goes last.
TERMS: tuple[type[Term], ...] = (Focus, Attribute, Relation, Direction, Part, Count)
