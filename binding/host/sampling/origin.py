"""What a run starts from. The host does not tell a run its denoise, so that is worked out."""

from bisect import bisect_left
from enum import Enum, auto
from functools import lru_cache

import comfy.samplers
from torch import Tensor

from .run import Run

SETTLED_DENOISE = 0.6
# For a schedule that is not one of the stock KSampler's. Those that shift with the picture's size
# start higher than the model's own, so there is a margin.
_SETTLED_ON_OTHER_SCHEDULES = 0.7
_LEAST_DENOISE = 0.05  # below this, every schedule starts under that margin


class Origin(Enum):
    NOISE = auto()
    PICTURE = auto()  # which the run may change a lot, or inpainting
    SETTLED_PICTURE = auto()  # a hires pass, a detailer's crop, a tile


@lru_cache(maxsize=1)  # several methods ask, and the answer may take a search
def origin_of(run: Run) -> Origin:
    is_new = not run.latent.any() or run.is_full
    if not is_new and _is_settled(run, run.sigmas.cpu()):
        return Origin.SETTLED_PICTURE
    # Some schedules start a little below the model's highest level.
    is_new = is_new or bool(run.sigmas[0] >= run.sampling.percent_to_sigma(0.01))
    return Origin.NOISE if is_new and run.mask is None else Origin.PICTURE


def _is_settled(run: Run, sigmas: Tensor) -> bool:
    """At denoise d, the KSampler takes the last n of int(n / d) steps."""
    steps, start = len(sigmas) - 1, float(sigmas[0])
    totals = range(steps + 1, int(steps / _LEAST_DENOISE) + 1)
    if start <= run.sampling.percent_to_sigma(1 - SETTLED_DENOISE):
        return True
    for scheduler in comfy.samplers.KSampler.SCHEDULERS:

        def tail(total: int, scheduler: str = scheduler) -> Tensor:
            return comfy.samplers.calculate_sigmas(run.sampling, scheduler, total)[
                -steps - 1 :
            ].cpu()

        at = bisect_left(totals, True, key=lambda total: bool(tail(total)[0] <= start * 1.00001))
        for total in totals[max(at - 2, 0) : at + 3]:  # rounding makes some starts uneven
            if (found := tail(total)).shape == sigmas.shape and found.allclose(sigmas, 1e-5):
                return total >= int(steps / SETTLED_DENOISE)
    return start <= run.sampling.percent_to_sigma(1 - _SETTLED_ON_OTHER_SCHEDULES)
