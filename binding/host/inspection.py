"""Reading the bindings of a finished latent, with one forward pass."""

from dataclasses import replace
from typing import Any

import comfy.sample
import comfy.samplers
import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import BindingError
from ..guidance.scores import Reading, read_bindings
from .conditioning import NO_BINDINGS, Conditioning, positive_bindings
from .families import family_of
from .gradient import CutPass
from .rbind import without_rbind

# Halfway through the schedule, the layout is still there and the model still looks for it.
_PROGRESS = 0.5
_MAX_ENTITIES = 24
_TIME_RANGE = ("start_percent", "end_percent", "clip_start_percent", "clip_end_percent")


def inspect(
    model: Any, conditioning: Conditioning, latent: Tensor
) -> tuple[list[list[Reading]], list[str]]:
    """Each image's readings, with maps at the latent's size, and notes."""
    family, model = family_of(model), without_rbind(model)
    latent = comfy.sample.fix_empty_latent_channels(model, latent)
    readings: list[list[Reading]] = [[] for _ in latent]
    notes: list[str] = []

    def read(wrapped: Any, x: Tensor, sigmas: Tensor, extra_args: Any, **_: Any) -> Tensor:
        found = positive_bindings(wrapped.inner_model)
        if found is None:
            raise BindingError(NO_BINDINGS)
        notes.extend(found[1] if found[0] else ["There is nothing to bind.", *found[1]])
        cut = CutPass(model, family, family.layers)
        for cond, targets in found[0]:
            targets, left = targets.most_useful(_MAX_ENTITIES)
            notes.extend([f"Not shown: {', '.join(left)}."] if left else [])
            maps = cut.attention(cond, x, sigmas[0].expand(len(x)), extra_args["model_options"])
            for row, attention in zip(readings, () if maps is None else maps.cpu(), strict=False):
                for reading in read_bindings(attention, targets):
                    row.append(replace(reading, heat=_placed(reading.heat, cond.get("area"), x)))
        return x

    guider = comfy.samplers.CFGGuider(model)
    always = [[t, {k: v for k, v in e.items() if k not in _TIME_RANGE}] for t, e in conditioning]
    guider.inner_set_conds({"positive": always})
    sigmas = torch.tensor([model.get_model_object("model_sampling").percent_to_sigma(_PROGRESS), 0])
    noise = torch.randn(latent[:1].shape, generator=torch.Generator().manual_seed(0))
    sampler = comfy.samplers.KSAMPLER(read)
    guider.sample(noise.expand_as(latent), latent, sampler, sigmas, disable_pbar=True, seed=0)
    return readings, notes


def _placed(heat: Tensor, area: Any, x: Tensor) -> Tensor:
    """A map of a cond's area, within the whole latent."""
    whole = heat.new_zeros(x.shape[-2:])
    part = whole
    if area is not None:
        (height, width), (top, left) = area[: len(area) // 2][-2:], area[-2:]
        part = whole[top : top + height, left : left + width]
    part.copy_(F.interpolate(heat[None, None], part.shape, mode="bilinear")[0, 0])
    return whole
