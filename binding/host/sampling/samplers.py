"""Following any sampler's steps, and letting a method move its latent before each."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import comfy.k_diffusion.sampling
import torch
from torch import Tensor

_BY_CALLS = {
    1: """euler euler_cfg_pp euler_ancestral euler_ancestral_cfg_pp lms dpmpp_2m dpmpp_2m_cfg_pp
    dpmpp_2m_sde dpmpp_2m_sde_gpu dpmpp_2m_sde_heun dpmpp_2m_sde_heun_gpu dpmpp_3m_sde
    dpmpp_3m_sde_gpu ddpm lcm ipndm ipndm_v deis res_multistep res_multistep_cfg_pp
    res_multistep_ancestral res_multistep_ancestral_cfg_pp gradient_estimation
    gradient_estimation_cfg_pp er_sde cfgpp_ud10_ab""",
    2: """heun dpm_2 dpm_2_ancestral dpmpp_2s_ancestral dpmpp_2s_ancestral_cfg_pp dpmpp_sde
    dpmpp_sde_gpu seeds_2 exp_heun_2_x0 exp_heun_2_x0_sde""",
    3: "seeds_3",
}
# Model calls per step, of the stock samplers whose first call is given their own latent.
CALLS_PER_STEP = {name: calls for calls, names in _BY_CALLS.items() for name in names.split()}
_ROUNDING = 1e-4  # of a noise level that a sampler has worked out again

# Step, latent, sigma and the model call's other arguments. It changes the latent in place.
StepHook = Callable[[int, Tensor, Tensor, dict[str, Any]], None]


class Steps:
    """Where a host SAMPLER is in its schedule."""

    def __init__(self, sampler: Any, sigmas: Tensor) -> None:
        self._sampler, self.done = sampler, 0
        self.levels: list[float] = sigmas.tolist()
        function = getattr(sampler, "sampler_function", type(sampler))
        name = getattr(function, "__name__", "custom").removeprefix("sample_")
        is_stock = function is getattr(comfy.k_diffusion.sampling, f"sample_{name}", None)
        self.calls_per_step = CALLS_PER_STEP.get(name) if is_stock else None
        # Any other sampler's step is told by its noise level, so the levels must fall.
        falls = all(above >= below for above, below in pairwise(self.levels))
        is_movable = self.calls_per_step or (falls and hasattr(sampler, "sampler_function"))
        self.unmovable = None if is_movable else name

    def counting(self, callback: Callable[..., None] | None) -> Callable[..., None]:
        """The host's callback, which comes after each step's first model call."""

        def count(step: int, *rest: Any) -> None:
            self.done = step + 1
            if callback is not None:
                callback(step, *rest)

        return count

    def level(self, sigma: Tensor) -> float:
        """That of the present model call. Asking the device would wait for all its work."""
        return self.levels[self.done] if self.calls_per_step == 1 else float(sigma.flatten()[0])

    def hooked(self, hook: StepHook, sampling: Any) -> Any:
        """A copy of the sampler that calls `hook` before each step."""

        def sample(model: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            mover = _Mover(self, hook, sampling, x.shape)
            proxy = _Proxy(model, partial(mover.predict, model))
            return mover.ended(self._sampler.sampler_function(proxy, x, *args, **kwargs))

        sampler = copy.copy(self._sampler)
        sampler.sampler_function = sample
        return sampler


class _Proxy:
    """The sampler's model with another call. Samplers read and set its attributes."""

    __slots__ = ("__dict__", "_call")

    def __init__(self, model: Any, call: Callable[..., Tensor]) -> None:
        self.__dict__, self._call = vars(model), call

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._call(*args, **kwargs)


class _Mover:
    """Moves a known sampler's own latent. For any other, it carries the moves beside it.

    A move of m at noise level s is a change of m / s to the noise. Showing the model that changed
    noise from then on solves the same equation, whatever the solver keeps. A sampler that
    replaces a part of the noise would have lost that part of the move, so it fades alike.
    """

    def __init__(self, steps: Steps, hook: StepHook, sampling: Any, shape: torch.Size) -> None:
        self._steps, self._hook, self._sampling, self._shape = steps, hook, sampling, shape
        self._calls = self._next = 0
        self._carried: Tensor | None = None  # the change to the noise
        self._last: tuple[Tensor, Tensor]  # the last call's prediction, and the noise it implies

    def predict(self, model: Any, x: Tensor, sigma: Tensor, **call: Any) -> Tensor:
        steps, calls = self._steps, self._calls
        self._calls += 1
        # Some options change a sampler's number of calls. Never move the wrong tensor.
        if steps.calls_per_step and -(-calls // steps.calls_per_step) != steps.done:
            steps.calls_per_step = None
        if steps.calls_per_step:
            if calls % steps.calls_per_step == 0:
                self._hook(self._next, x, sigma, call)
                self._next += 1
            return model(x, sigma, **call)
        if x.shape != self._shape or (level := steps.level(sigma)) <= 0:  # a tile, or another size
            return model(x, sigma, **call)
        moved = self._moved(x, level)
        for start in steps.levels[self._next : -1]:
            if level <= start * (1 + _ROUNDING):
                self._hook(self._next, moved, sigma, call)
                self._next += 1
        denoised = model(moved, sigma, **call)
        self._carried = (moved - x) / level
        self._last = denoised.clone(), self._noise(x, level, denoised)
        return denoised

    def ended(self, x: Tensor) -> Tensor:
        level = self._steps.levels[-1]
        return self._moved(x, level) if level > 0 and x.shape == self._shape else x

    def _moved(self, x: Tensor, level: float) -> Tensor:
        if self._carried is None:
            return x.clone()
        denoised, before = self._last
        now = self._noise(x, level, denoised) / level
        fresh = now.square().mean(1) * (1 - torch.cosine_similarity(now, before) ** 2)  # variance
        kept = (1 - fresh).clamp_min(0).sqrt()
        return x + self._carried * level * kept.view(-1, *[1] * (x.ndim - 1))

    def _noise(self, x: Tensor, level: float, denoised: Tensor) -> Tensor:
        signal = self._sampling.noise_scaling(x.new_full((), level), torch.zeros_like(x), denoised)
        return (x - signal).flatten(1)
