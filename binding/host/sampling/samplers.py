"""Which samplers let a method move their own latent, and calling it once a step."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.k_diffusion.sampling
from comfy.extra_samplers import uni_pc
from torch import Tensor

from ...errors import BindingError

_BY_CALLS = {
    1: """euler euler_cfg_pp euler_ancestral euler_ancestral_cfg_pp lms dpmpp_2m dpmpp_2m_cfg_pp
    dpmpp_2m_sde dpmpp_2m_sde_gpu dpmpp_2m_sde_heun dpmpp_2m_sde_heun_gpu dpmpp_3m_sde
    dpmpp_3m_sde_gpu ddpm lcm ipndm ipndm_v deis res_multistep res_multistep_cfg_pp
    res_multistep_ancestral res_multistep_ancestral_cfg_pp gradient_estimation
    gradient_estimation_cfg_pp er_sde unipc unipc_bh2""",
    2: """heun dpm_2 dpm_2_ancestral dpmpp_2s_ancestral dpmpp_2s_ancestral_cfg_pp dpmpp_sde
    dpmpp_sde_gpu seeds_2 exp_heun_2_x0 exp_heun_2_x0_sde""",
    3: "seeds_3",
}
# Model calls per step. The first is given the sampler's own latent, or by UniPC a copy of it.
CALLS_PER_STEP = {name: calls for calls, names in _BY_CALLS.items() for name in names.split()}

# Step, latent, sigma and the model call's other arguments. It changes the latent in place.
StepHook = Callable[[int, Tensor, Tensor, dict[str, Any]], None]


def with_step_hook(sampler: Any, hook: StepHook) -> Any:
    """A copy of a host SAMPLER that calls `hook` before each step."""
    function: Any = getattr(sampler, "sampler_function", type(sampler))
    name = getattr(function, "__name__", "custom").removeprefix("sample_").removesuffix("_function")
    home = uni_pc if name.startswith("unipc") else comfy.k_diffusion.sampling
    if name not in CALLS_PER_STEP or function != getattr(home, f"sample_{name}", None):
        raise _unsupported(name)
    hooked = copy.copy(sampler)
    proxy = _UniPCModel if home is uni_pc else _HookedModel
    hooked.sampler_function = partial(_sample, function, partial(proxy, name, hook))
    return hooked


def _sample(
    function: Callable[..., Tensor],
    proxy: Callable[[Any], "_HookedModel"],
    model: Any,
    x: Tensor,
    sigmas: Tensor,
    **kwargs: Any,
) -> Tensor:
    hooked, callback = proxy(model), kwargs.get("callback")

    def on_step(info: dict[str, Any]) -> None:
        hooked.after_first_call(info["i"], info["x"], is_last=info["i"] == len(sigmas) - 2)
        if callback is not None:
            callback(info)

    return function(hooked, x, sigmas, **{**kwargs, "callback": on_step})


class _HookedModel:
    def __init__(self, name: str, hook: StepHook, model: Any) -> None:
        self._name, self._hook, self._model = name, hook, model
        self._calls = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, x: Tensor, sigma: Tensor, **kwargs: Any) -> Tensor:
        step, call = divmod(self._calls, CALLS_PER_STEP[self._name])
        self._calls += 1
        if call == 0:
            self._hook(step, x, sigma, kwargs)
        return self._model(x, sigma, **kwargs)

    def after_first_call(self, step: int, state: Tensor, is_last: bool) -> None:
        # Some options change a sampler's number of calls. Never guide the wrong tensor.
        if self._calls != step * CALLS_PER_STEP[self._name] + 1:
            raise _unsupported(f"{self._name} with these options")


class _UniPCModel(_HookedModel):
    """UniPC hands out a rescaled copy and then corrects its state, so the move is added after."""

    def __call__(self, x: Tensor, sigma: Tensor, **kwargs: Any) -> Tensor:
        moved = x.clone()  # UniPC reads x again, to recover the prediction
        denoised = super().__call__(moved, sigma, **kwargs)
        self._move = (moved - x) / (1 + sigma[0] ** 2).sqrt()
        return denoised

    def after_first_call(self, step: int, state: Tensor, is_last: bool) -> None:
        super().after_first_call(step, state, is_last)
        if not is_last:  # by then the state is the finished picture
            state += self._move


def _unsupported(name: str) -> BindingError:
    return BindingError(
        f"R-Bind does not support the sampler {name}. "
        "Choose euler, euler_ancestral, dpmpp_2m, dpmpp_2m_sde, uni_pc or heun."
    )
