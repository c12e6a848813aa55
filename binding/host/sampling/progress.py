"""Where a run's steps lie on its picture's way from noise. Several runs may share that way."""

import comfy.samplers
import numpy as np

from .origin import Origin, origin_of
from .run import Run

_LEVELS = np.linspace(0, 1, 201)
_MOST_STEPS = 150  # of a schedule that is searched for


def goes_on(run: Run) -> bool:
    """Whether the run takes over the unfinished latent of another, and adds no noise."""
    return bool(run.latent.any()) and not run.noise.any()


def noise_progress(run: Run) -> list[float]:
    """At each of the run's noise levels, from 0 to 1, as the host's time ranges count."""
    sigmas = [min(run.sampling.percent_to_sigma(p), run.sampling.sigma_max.item()) for p in _LEVELS]
    progress = np.interp(-run.sigmas.cpu().numpy(), -np.array(sigmas), _LEVELS).tolist()
    is_new = not goes_on(run) and (not run.latent.any() or origin_of(run) is Origin.NOISE)
    return [0.0, *progress[1:]] if is_new else progress


def step_shares(run: Run) -> list[float]:
    """Before each step, the share of the picture's steps that is done.

    A part of a schedule is looked for in the stock ones. If it is in none, noise levels decide.
    """
    sigmas, progress = run.sigmas.cpu(), noise_progress(run)
    steps = len(sigmas) - 1
    if progress[0] == 0 and sigmas[-1] <= run.sampling.sigma_min.item():
        return [step / steps for step in range(steps)]
    for total in range(steps, _MOST_STEPS):
        for scheduler in comfy.samplers.KSampler.SCHEDULERS:
            whole = comfy.samplers.calculate_sigmas(run.sampling, scheduler, total).cpu()
            first = int((whole - sigmas[0]).abs().argmin())
            part = whole[first : first + steps + 1]
            if part.shape == sigmas.shape and part.allclose(sigmas, 1e-5):
                return [(first + step) / (len(whole) - 1) for step in range(steps)]
    return progress[:-1]
