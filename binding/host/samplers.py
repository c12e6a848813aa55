"""Which samplers R-Bind can guide, and calling it once a step on their own latent."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.k_diffusion.sampling
from torch import Tensor

from ..errors import BindingError

# Model calls per step. The first of them is given the sampler's own latent.
CALLS_PER_STEP = {
    **dict.fromkeys(
        """euler euler_cfg_pp euler_ancestral euler_ancestral_cfg_pp lms dpmpp_2m dpmpp_2m_cfg_pp
        dpmpp_2m_sde dpmpp_2m_sde_gpu dpmpp_2m_sde_heun dpmpp_2m_sde_heun_gpu dpmpp_3m_sde
        dpmpp_3m_sde_gpu ddpm lcm ipndm ipndm_v deis res_multistep res_multistep_cfg_pp
        res_multistep_ancestral res_multistep_ancestral_cfg_pp gradient_estimation
        gradient_estimation_cfg_pp er_sde""".split(),
        1,
    ),
    **dict.fromkeys(
        ["heun", "dpm_2", "dpm_2_ancestral", "dpmpp_sde", "dpmpp_sde_gpu", "seeds_2"], 2
    ),
    "seeds_3": 3,
}

# Step, latent, sigma and the model call's other arguments. It changes the latent in place.
StepHook = Callable[[int, Tensor, Tensor, dict[str, Any]], None]


def with_step_hook(sampler: Any, hook: StepHook) -> Any:
    """A copy of a host SAMPLER that calls `hook` before each step."""
    function = getattr(sampler, "sampler_function", type(sampler))
    name = getattr(function, "__name__", "custom").removeprefix("sample_").removesuffix("_function")
    stock = getattr(comfy.k_diffusion.sampling, f"sample_{name}", None)
    if name not in CALLS_PER_STEP or function is not stock:
        raise _unsupported(name.replace("unipc", "uni_pc"))
    hooked = copy.copy(sampler)
    hooked.sampler_function = partial(_sample, function, name, hook)
    return hooked


def _sample(
    function: Callable[..., Tensor],
    name: str,
    hook: StepHook,
    model: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    hooked, callback = _HookedModel(model, CALLS_PER_STEP[name], hook), kwargs.get("callback")

    def check_step(info: dict[str, Any]) -> None:
        # Some options change a sampler's number of calls. Never guide the wrong tensor.
        if (info["i"], id(info["x"])) != hooked.last_step:
            raise _unsupported(f"{name} with these options")
        if callback is not None:
            callback(info)

    return function(hooked, *args, **{**kwargs, "callback": check_step})


class _HookedModel:
    def __init__(self, model: Any, calls_per_step: int, hook: StepHook) -> None:
        self._model, self._calls_per_step, self._hook = model, calls_per_step, hook
        self._calls = 0
        self.last_step: tuple[int, int] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, x: Tensor, sigma: Tensor, **kwargs: Any) -> Tensor:
        step, call = divmod(self._calls, self._calls_per_step)
        self._calls += 1
        if call == 0:
            self.last_step = (step, id(x))
            self._hook(step, x, sigma, kwargs)
        return self._model(x, sigma, **kwargs)


def _unsupported(name: str) -> BindingError:
    return BindingError(
        f"R-Bind does not support the sampler {name}. "
        "Choose euler, euler_ancestral, dpmpp_2m, dpmpp_2m_sde or heun."
    )
