"""A prompt's subjects in token positions, and where the prompt says that they stand.

Shapes: S members, h x w positions. Coordinates are shares of the picture's sides.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import combinations, permutations
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..spec.model import Box, Direction, Place

_WAYS: dict[Place | None, Direction] = {
    "left": (0, -1),
    "right": (0, 1),
    "top": (-1, 0),
    "bottom": (1, 0),
}
# How far the centre reaches from the middle: beside other subjects, and for a lone portrait.
_CENTRE, _LONE_CENTRE = 0.22, 0.35
STATED = 400.0  # the pull of any cue but the order, per side of the picture
_SAME_PROPORTIONS = 0.03


class Cue(IntEnum):
    """What sets two subjects apart. The highest wins."""

    NONE = 0
    ORDER = 1  # of mention
    RELATION = 2
    PLACE = 3
    BOX = 4
    MASK = 5


@dataclass(frozen=True)
class Member:
    name: str
    noun: tuple[int, ...]
    words: tuple[int, ...]  # none for the member that stands for the rest of the picture
    place: Place | None = None
    box: Box | None = None
    has_parts: bool = False
    mask: Tensor | None = field(default=None, compare=False)  # (H, W), from 0 to 1


NOBODY = Member("", (), ())


class Look(NamedTuple):
    """A word by which a member is found in a picture."""

    member: int
    positions: tuple[int, ...]
    is_own: bool  # no other member has it


class Link(NamedTuple):
    subject: int
    object: int
    direction: Direction | None  # None for two that may overlap


@dataclass(frozen=True)
class Cast:
    members: tuple[Member, ...]
    links: tuple[Link, ...] = ()
    looks: tuple[Look, ...] = ()
    is_ordered: bool = True  # the order of mention may lay the members out

    def with_rest(self) -> "Cast":
        """With a member for nobody, if the cues leave a part of the picture to no one."""
        places = {m.place for m in self.members if not m.box and m.mask is None}
        if places and (len(places) > 1 or None in places):
            return self
        return replace(self, members=(*self.members, NOBODY))

    def in_picture(self, size: tuple[int, int]) -> "Cast":
        """For a picture that exists. With other proportions than a mask's, it is a crop."""

        def fits(mask: Tensor) -> bool:
            return abs(mask.shape[0] * size[1] / (mask.shape[1] * size[0]) - 1) < _SAME_PROPORTIONS

        members = [
            m if m.mask is None or fits(m.mask) else replace(m, mask=None) for m in self.members
        ]
        has_rest = len(members) == 1 or all(member.mask is not None for member in members)
        return replace(self, members=(*members, *[NOBODY] * has_rest))

    def are_twins(self, a: int, b: int) -> bool:
        """With one noun, two subjects have one map."""
        return self.members[a].name.casefold() == self.members[b].name.casefold()


def marks_of(groups: Sequence[Sequence[int]]) -> Tensor:
    """Groups of token positions as rows (groups, t) of 0 and 1."""
    marks = torch.zeros(len(groups), 1 + max(max(group, default=0) for group in groups))
    for row, group in zip(marks, groups, strict=True):
        row[[*group]] = 1
    return marks


class Prior:
    """Per ordered pair of members: their cue, and how far a position is on the first's side."""

    def __init__(self, cast: Cast, size: tuple[int, int]) -> None:
        self._cast, count = cast, len(cast.members)
        self._at = torch.stack(
            torch.meshgrid(*((torch.arange(n) + 0.5) / n for n in size), indexing="ij")
        )
        self._anchors = torch.tensor([self._anchors_along(axis) for axis in (0, 1)]).T
        self.cues = torch.zeros(count, count, dtype=torch.long)
        self.sides = torch.zeros(count, count, *size)
        for a, b in combinations(range(count), 2):
            cue, side = self._pair(a, b)
            self.cues[a, b] = self.cues[b, a] = cue
            self.sides[a, b], self.sides[b, a] = side, -side

    def _pair(self, a: int, b: int) -> tuple[Cue, Tensor]:
        cast = self._cast
        first, second = cast.members[a], cast.members[b]
        if masks := [
            (m, sign) for m, sign in ((first.mask, 1), (second.mask, -1)) if m is not None
        ]:
            return Cue.MASK, torch.stack([sign * self._within(m) for m, sign in masks]).mean(0)
        if first.box and second.box:
            return Cue.BOX, (self._inside(first.box) - self._inside(second.box)) / 2
        if box := first.box or second.box:
            return Cue.BOX, self._inside(box) * (1 if first.box else -1)
        if first.place != second.place:
            if "center" in (first.place, second.place):
                reach = _CENTRE if second.name else _LONE_CENTRE
                near = reach - (self._at[self._axis_of(first.place, second.place)] - 0.5).abs()
                return Cue.PLACE, near if first.place == "center" else -near
            ways = torch.tensor([_WAYS.get(member.place, (0, 0)) for member in (first, second)])
            return Cue.PLACE, self._between(a, b, (ways[0] - ways[1]).sign())
        links = [link for link in cast.links if {link.subject, link.object} == {a, b}]
        for subject, _, direction in links:
            if direction:
                way = torch.tensor(direction)
                return Cue.RELATION, self._between(a, b, way if subject == a else -way)
        if not cast.is_ordered or (links and not cast.are_twins(a, b)):
            return Cue.NONE, torch.zeros_like(self._at[0])
        is_left = self._anchors[a, 1] < self._anchors[b, 1]
        return Cue.ORDER, self._between(a, b, torch.tensor([0, -1 if is_left else 1]))

    @staticmethod
    def _axis_of(*places: Place | None) -> int:
        return 0 if {"top", "bottom"} & {*places} else 1

    def _between(self, a: int, b: int, way: Tensor) -> Tensor:
        """The distance along `way` from the point halfway between two members' anchors."""
        middle = (self._anchors[a] + self._anchors[b]) / 2
        return torch.einsum("c,chw->hw", way / way.float().norm(), self._at - middle[:, None, None])

    def _inside(self, box: Box) -> Tensor:
        """The distance to a box's nearest edge, negative outside. The picture's edges are none."""
        low, high = (
            torch.tensor([[box.top, box.left], [box.bottom, box.right]])[..., None, None] / 100
        )
        low, high = low.where(low > 0, -1), high.where(high < 1, 2)
        return torch.minimum(self._at - low, high - self._at).amin(0)

    def _within(self, mask: Tensor) -> Tensor:
        """The distance at which a stated cue gives the mask's value as the share."""
        _, height, width = self._at.shape
        coarse = F.adaptive_avg_pool2d(mask[None], (height, width))[0]
        return coarse.logit().clamp(-20, 20) / STATED

    def _anchors_along(self, axis: int) -> list[float]:
        """The middles of equal columns, or rows, in the order that the cues give."""
        members = self._cast.members
        pinned = [_pinned(member, axis) for member in members]
        before = {
            (subject, other) if direction[axis] < 0 else (other, subject)
            for subject, other, direction in self._cast.links
            if direction and direction[axis]
        }
        depth = [0] * len(members)
        for _ in members:
            for a, b in permutations(range(len(members)), 2):
                if (a, b) in before:
                    depth[b] = max(depth[b], depth[a] + 1)
        # Subjects stand side by side unless told otherwise, so only columns follow the mentions.
        keys = [(pinned[i], depth[i], i * axis) for i in range(len(members))]
        ranks = sorted(set(keys))
        return [(ranks.index(key) + 0.5) / len(ranks) for key in keys]


def _pinned(member: Member, axis: int) -> float:
    """Where a member is said to stand along an axis, from -1 to 1."""
    if member.mask is not None:
        mass = member.mask.sum(1 - axis)
        return float(mass @ torch.linspace(-1, 1, len(mass)) / mass.sum())
    if member.box:
        return (member.box[1 - axis] + member.box[3 - axis]) / 100 - 1
    return _WAYS.get(member.place, (0, 0))[axis]
