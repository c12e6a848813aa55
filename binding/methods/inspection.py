"""Reading the bindings of a finished latent, with one forward pass."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ..errors import BindingError
from ..guidance.scores import Reading, read_bindings
from ..host.attention.reading import ReadingPass
from ..host.models import architecture_of
from ..host.models.families import family_of
from ..host.sampling.looking import look_at
from ..host.text.conditioning import NO_BINDINGS, bound_in
from ..host.types import Cond, Conditioning, Options, Patcher

# Halfway through the schedule, the layout is still there and the model still looks for it.
_PROGRESS = 0.5
_MAX_ENTITIES = 24


@dataclass(frozen=True)
class NotShown:
    entities: list[str]


def inspect(
    model: Patcher, conditioning: Conditioning, latent: Tensor
) -> tuple[list[list[Reading]], list[object]]:
    """Each image's readings, with maps at the latent's size, and facts."""
    architecture = architecture_of(model)
    sites = architecture.choose(family_of(model).layers_for(architecture))
    readings: list[list[Reading]] = [[] for _ in latent]
    facts: list[object] = []

    def read(conds: list[Cond], x: Tensor, sigma: Tensor, options: Options) -> None:
        if (bound := bound_in(conds)) is None:
            raise BindingError(NO_BINDINGS)
        facts.append(bound)
        cut = ReadingPass(model, architecture, sites, lambda _: ())
        for cond, targets in bound.targets:
            targets, left = targets.most_useful(_MAX_ENTITIES)
            facts.extend([NotShown(left)] if left else [])
            maps = cut.attention(cond, x, sigma, options)
            for row, attention in zip(readings, () if maps is None else maps.cpu(), strict=False):
                for reading in read_bindings(attention, targets):
                    row.append(replace(reading, heat=_placed(reading.heat, cond.get("area"), x)))

    look_at(model, conditioning, latent, _PROGRESS, read)
    return readings, facts


def _placed(heat: Tensor, area: Any, x: Tensor) -> Tensor:
    """A map of a cond's area, within the whole latent."""
    whole = heat.new_zeros(x.shape[-2:])
    part = whole
    if area is not None:
        (height, width), (top, left) = area[: len(area) // 2][-2:], area[-2:]
        part = whole[top : top + height, left : left + width]
    part.copy_(F.interpolate(heat[None, None], part.shape, mode="bilinear")[0, 0])
    return whole
