"""Where a prompt's subjects are during one run, for their LoRAs.

Shapes: B batch, S subjects, h x w positions.
"""

from collections.abc import Collection
from dataclasses import replace
from enum import Enum, auto

import torch
from torch import Tensor

from ..guidance.cast import Cast
from ..guidance.masks import shared_out
from ..guidance.regions import Regions, resized
from ..host.sampling.looking import noised
from ..host.sampling.run import Run
from ..host.text.conditioning import area_of
from ..host.types import Cond
from .masks import PROGRESS, figures_in
from .sharing import Part, Prepared, paused_for


class Where(Enum):
    EVERYWHERE = auto()
    REGION = auto()
    MASK = auto()
    PICTURE = auto()  # where its subject was found
    PROMPT = auto()  # where the prompt puts its subject, who could not be looked for
    MIXED = auto()  # thinly everywhere, since another node tiles the picture
    NOWHERE = auto()


class Whereabouts:
    """From noise they are the regions. In a picture they are read once, before the first step."""

    def __init__(
        self,
        run: Run,
        cond: Cond,
        offset: int,
        prepared: Prepared,
        part: Part | None,
        index: int,
        needed: Collection[int],
    ) -> None:
        """`index` counts the run's prompts. Only the `needed` subjects' shares must be right."""
        self.cond, self.offset, self.part, self.size = cond, offset, part, area_of(cond, run.noise)
        self.follows = part if part and part.has_prior else None
        if part:
            part.has_loras = bool(needed)
        self._level: float | None = None
        self._where, self._cast = Where.REGION, prepared.cast
        paused = paused_for(run, prepared)
        states = paused.states[index : index + 1] if paused and paused.has_prior else []
        if self.follows or not needed:
            shares = torch.ones(1, len(prepared.cast.members), 1, 1)
        elif states and states[0]:
            shares = states[0].shares
        else:
            self._cast = prepared.cast.in_picture(self.size)
            shares, self._where = self._read(run, len(prepared.cast.members), needed)
        self._shares = shares.to(run.device)

    def shares(self, level: float) -> Tensor:
        """(B, S, h, w). All calls at one noise level get the same, in whatever order they come."""
        if self.follows and level != self._level:
            state = self.follows.state or self.follows.regions.start()
            self._level, self._shares = level, state.shares
        return self._shares

    def where(self, member: int) -> Where:
        return self._where if self._cast.members[member].mask is None else Where.MASK

    def _read(self, run: Run, count: int, needed: Collection[int]) -> tuple[Tensor, Where]:
        """Masks hold, and the other subjects share out what those leave."""
        named: Cast = replace(self._cast, members=self._cast.members[:count])
        free = [at for at, member in enumerate(named.members) if member.mask is None]
        if count == len(free) == 1:
            return torch.ones(1, 1, 1, 1), Where.EVERYWHERE
        shares = Regions(self._cast, self.size, True, torch.device("cpu")).start().shares
        if len(free) == 1 or {*free}.isdisjoint(needed):
            return shares, Where.REGION
        if not run.latent.any():
            return shares, Where.PROMPT
        x, sigma = noised(run, PROGRESS)
        figures = figures_in(run.patcher, self.cond, self.offset, named, x, sigma, run.options)
        if figures is None:
            return shares, Where.PROMPT
        shares = resized(shares, (figures.shape[2], figures.shape[3])).repeat(len(x), 1, 1, 1)
        nearest = torch.stack([shared_out(own[free]) for own in figures])
        shares[:, free] = shares[:, free].sum(1, keepdim=True) * nearest
        return shares, Where.PICTURE
