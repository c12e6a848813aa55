"""How much each cond counts in the model's prediction."""

import comfy.samplers
import torch
from torch import Tensor

from ..types import Cond

_READ = ("uuid", "timestep_start", "timestep_end", "area", "strength", "mask", "mask_strength")


def shares_of(conds: list[Cond], x: Tensor, sigma: Tensor) -> dict[object, Tensor]:
    """By uuid, for those within their time range: from strength, mask and area, shaped as x.

    The host divides by the sum of the strengths. Here a sum below 1 is left as it is.
    """
    weights = {}
    for cond in conds:
        bare: Cond = {key: cond[key] for key in _READ if key in cond} | {"model_conds": {}}
        if (found := comfy.samplers.get_area_and_mult(bare, x, sigma)) is not None:
            weights[cond["uuid"]] = part = torch.zeros_like(x)
            for axis in range(len(found.area or ()) // 2):
                part = part.narrow(
                    axis + 2, found.area[len(found.area) // 2 + axis], found.area[axis]
                )
            part.copy_(found.mult)
    defaults = {cond["uuid"] for cond in conds if "default" in cond} & weights.keys()
    total = sum((w for uuid, w in weights.items() if uuid not in defaults), torch.zeros_like(x))
    weights |= dict.fromkeys(defaults, (1 - total).relu())  # they fill what the others leave
    return {uuid: weight / total.clamp_min(1) for uuid, weight in weights.items()}
