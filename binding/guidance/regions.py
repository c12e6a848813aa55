"""Sharing the picture out among the subjects, and what a share does to attention.

Shapes: B batch, H heads, S members, h x w positions, T text tokens, N all tokens, D head width.
docs/method.md explains the rules.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .cast import STATED, Cast, Cue, Prior
from .maps import Layout

WINDOW = 0.6  # of the way from noise to picture; after that, who wears what is settled
_SIDE = 32  # regions are worked out on a grid of at most this
_READ_SIDE = 22  # and maps are read on one of at most this, since they are blurred anyway
_MARK = 1024.0  # keeps faint attention above the smallest numbers of fp16
_KEEP = 0.4  # of the running mean of the maps
# How far a noun's attention is spread, as a share of the side. Clothes hang below a face.
_REACH, _REACH_DOWN = 0.12, 0.3
_ELSEWHERE = 0.2  # what attention outside a subject's region counts for
_SHARPNESS, _SURE = 8.0, 3.0  # a factor on the log ratio of two subjects' attention, and its cap
_APART = (0.1, 0.3)  # between these distances, two maps go from telling nothing to being trusted
_ORDER = 60.0  # the pull of the order of mention, per side of the picture
# The weight of a subject's own encoding, and the most of it that replaces the full prompt. The
# rest goes to its difference from the others', which says nothing of how many subjects there are.
_OWN, _REPLACING = 0.6, 0.55
_FOR_OBJECTS = 1 / _OWN  # a factor on both: a subject without parts is not lost so easily


@dataclass(frozen=True)
class Gains:
    """What is added to a word's logits inside its subject's region, and taken off outside."""

    own: float = 1.0
    rival: float = 4.0
    cfg: float = 1.0  # at which they were found


class State(NamedTuple):
    shares: Tensor  # (B, S, h, w); they sum to 1 over the members
    near: Tensor  # (B, S, h, w), up to 1: how near a position is to where the member is drawn
    maps: Tensor | None = None  # (B, S, h, w), the running mean
    trust: Tensor | None = None  # (B, S, S), how well the maps tell two members apart

    def on(self, grid: tuple[int, int]) -> "State":
        return State(resized(self.shares, grid), resized(self.near, grid))


class Regions:
    """The rules for one cast in one picture. No method waits for the device."""

    def __init__(self, cast: Cast, size: tuple[int, int], has_prior: bool, device: torch.device):
        height, width = (max(round(side * min(_SIDE / max(size), 1)), 1) for side in size)
        self.size, members = (height, width), cast.members
        prior = Prior(cast, self.size)
        self.cues = prior.cues * (has_prior | (prior.cues == Cue.MASK))
        others = ~torch.eye(len(members), dtype=torch.bool)
        # Where only attention can tell two subjects apart, the layout is left to the model.
        self.is_free = (others & (self.cues == Cue.NONE)).any(1) & (self.cues <= Cue.ORDER).all(1)
        has_noun = torch.tensor([bool(member.noun) for member in members])
        has_words = torch.tensor([bool(member.words) for member in members])
        has_parts = torch.tensor([member.has_parts for member in members])
        twins = [[cast.are_twins(a, b) for b in range(len(members))] for a in range(len(members))]
        has_maps = has_noun[:, None] & has_noun & (self.cues < Cue.BOX)
        is_ordered = self.cues == Cue.ORDER
        self._can_differ = (has_maps & ~torch.tensor(twins)).to(device)
        # With no order to start from, even a faint difference of the maps has to decide.
        is_seeded = (self.cues != Cue.NONE) | (not cast.is_ordered)
        self._is_seeded = (has_maps & is_seeded).to(device)
        self._stated = (STATED * (self.cues > Cue.ORDER)).to(device)
        self._first = (_ORDER * is_ordered).to(device)
        # A face says little about how far a figure reaches, so figures keep to their columns.
        stays = has_parts[:, None] | has_parts | ~has_maps
        self._lasting = (_ORDER * (is_ordered & stays)).to(device)
        self._pushed = (has_words & ~self.is_free)[:, None, None].to(device)
        self._has_parts = has_parts[:, None, None].to(device)
        self._sides = prior.sides.to(device)
        reaches = (_REACH_DOWN if member.has_parts else _REACH for member in members)
        self._down = torch.stack([_spread(height, reach) for reach in reaches]).to(device)
        self._across = _spread(width, _REACH).T.to(device)

    def start(self) -> State:
        """The prior alone."""
        shares = self._shared((self._stated + self._first)[None], 0)
        return State(shares, torch.ones_like(shares))

    def after(self, state: State, maps: Tensor) -> State:
        """The state once the nouns' maps (B, S, h, w) of a further model call are known."""
        maps = maps if state.maps is None else maps.lerp(state.maps, _KEEP)
        anywhere = self._near(maps.square())
        apart = (anywhere[:, :, None] - anywhere[:, None]).abs().mean((3, 4)) / 2
        trust = ((apart - _APART[0]) / (_APART[1] - _APART[0])).clamp(0, 1) * self._can_differ
        # A subject is what its noun looks at in its own region. So two with one noun differ too.
        logs = self._near(maps.square() * (state.shares + _ELSEWHERE)).log()
        lead = (logs[:, :, None] - logs[:, None]).clamp(-_SURE, _SURE)
        evidence = _SHARPNESS * lead * torch.maximum(trust, self._is_seeded)[..., None, None]
        shares = self._shared(self._stated + self._lasting * (1 - trust), evidence)
        return State(shares, (logs - logs.amax((2, 3), keepdim=True)).exp(), maps, trust)

    def gains(self, state: State, gains: Gains, cfg: float) -> Tensor:
        """Each member's bias (B, S, h, w). Where shares are equal nothing is known or added.

        A gain over a whole region invites a second copy of its subject. So an object gains only
        near where it is. A face does not show that for a figure, whose gain falls with cfg instead.
        """
        lead = state.shares * state.shares.shape[1] - 1
        part = torch.where(self._has_parts, gains.cfg / max(cfg, gains.cfg), state.near)
        own = gains.own * self._pushed * part / (state.shares.shape[1] - 1)
        return lead * torch.where(lead > 0, own, gains.rival)

    def blend(self, shares: Tensor, cfg: float) -> Tensor:
        """The weight (B, S, h, w) of each member's own encoding.

        Told of one subject, a model may draw only one. A high cfg pulls the other way.
        """
        lead, replacing = shares - 1 / shares.shape[1], _REPLACING * (1 - 1 / max(cfg, 1))
        alone = lead.relu() / (1 - 1 / shares.shape[1])
        scale = self._pushed * torch.where(self._has_parts, 1, _FOR_OBJECTS)
        return scale * (replacing * alone + (_OWN - replacing) * lead)

    def _near(self, maps: Tensor) -> Tensor:
        """Maps spread over their surroundings, with a mean of 1."""
        spread = self._down @ maps @ self._across
        return spread / spread.mean((2, 3), keepdim=True) + 1e-6

    def _shared(self, pull: Tensor, evidence: Tensor | float) -> Tensor:
        """A position goes to the member that beats each of the others there."""
        return F.logsigmoid(pull[..., None, None] * self._sides + evidence).sum(2).softmax(1)


def noun_maps(
    q: Tensor, k: Tensor, mask: Tensor | None, layout: Layout, nouns: Tensor, side: int = _READ_SIDE
) -> Tensor:
    """The attention (B, S, h, w) to each member's noun (S, T), with a mean of 1 over positions.

    It is the output of one fused attention, on a coarse grid, whose values mark the nouns.
    """
    stride = -(-max(layout.grid) // side)
    at = torch.arange(layout.start, layout.image.stop, device=q.device).view(layout.grid)
    down, right = ((n - 1) % stride // 2 for n in layout.grid)
    at = at[down::stride, right::stride]
    if mask is not None:
        mask = (mask if mask.shape[2] == 1 else mask[:, :, at.flatten()]).to(q.dtype)
    marks = k.new_zeros(k.shape[2], max(k.shape[3], len(nouns)))
    marks[layout.text, : len(nouns)] = (_MARK * nouns.T).to(k.dtype)
    values = marks.repeat(*k.shape[:2], 1, 1)  # some of CUDA's kernels misread a broadcast
    out = F.scaled_dot_product_attention(q[:, :, at.flatten()], k, values, mask)
    maps = out[..., : len(nouns)].float().mean(1).mT.nan_to_num(0, 0, 0) + 1e-9
    return (maps / maps.mean(-1, keepdim=True)).unflatten(-1, at.shape)


def resized(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """Maps (B, S, h, w) on another grid."""
    if maps.shape[2] % size[0] == 0 == maps.shape[3] % size[1]:
        return F.adaptive_avg_pool2d(maps, size)
    return F.interpolate(maps, size, mode="bilinear")


def _spread(side: int, onwards: float) -> Tensor:
    """A Gaussian blur (side, side) that reaches `onwards` towards higher indices."""
    at = torch.arange(side) / side
    distance = at[:, None] - at
    return (-0.5 * (distance / torch.where(distance > 0, onwards, _REACH)).square()).exp()
