"""Looking at a picture's latent with the model, without taking a step."""

from collections.abc import Callable
from typing import Any

import comfy.sample
import comfy.samplers
import torch
from torch import Tensor

from ..attention.calls import ModelCall
from ..attention.reading import Call, Forward, ReadingPass, own_call
from ..attention.taps import Tap, tapped
from ..models import architecture_of
from ..models.families import family_of
from ..types import Cond, Conditioning, Options, Patcher
from .joining import without_requests
from .run import Run, own_conds

_TIME_RANGE = ("start_percent", "end_percent", "clip_start_percent", "clip_end_percent")

Look = Callable[[list[Cond], Tensor, Tensor, Options], None]  # conds, x, sigma (B,), options


def look_at(
    model: Patcher, conditioning: Conditioning, latent: Tensor, progress: float, look: Look
) -> None:
    """Call `look` with the latent, under the noise that a run has at `progress` of its way.

    No method takes part, and no time range counts.
    """

    def sampler(wrapped: Any, x: Tensor, sigmas: Tensor, extra_args: Any, **_: Any) -> Tensor:
        conds = own_conds(wrapped.inner_model, "positive")
        look(conds, x, sigmas[0].expand(len(x)), extra_args["model_options"])
        return x

    model, conditioning = without_requests(model, conditioning)
    for _, extra in conditioning:  # these dicts are copies
        for key in _TIME_RANGE:
            extra.pop(key, None)
    guider = comfy.samplers.CFGGuider(model)
    guider.inner_set_conds({"positive": conditioning})
    latent = comfy.sample.fix_empty_latent_channels(model, latent)
    sigmas = torch.tensor([model.get_model_object("model_sampling").percent_to_sigma(progress), 0])
    arguments = (_noise(latent), latent, comfy.samplers.KSAMPLER(sampler), sigmas)
    guider.sample(*arguments, disable_pbar=True, seed=0)


def noised(run: Run, progress: float) -> tuple[Tensor, Tensor]:
    """The picture that a run starts from, as `look_at` shows it, and its sigma (B,)."""
    sigma, noise = run.sigmas[0], run.noise
    if noise.any():  # or else the latent is that of an unfinished run, with its noise in it
        sigma = sigma.new_tensor(run.sampling.percent_to_sigma(progress))
        noise = _noise(run.latent).to(noise)
    return run.sampling.noise_scaling(sigma, noise, run.latent), sigma.expand(len(noise))


def predict(
    model: Patcher,
    cond: Cond,
    x: Tensor,
    sigma: Tensor,
    options: Options,
    tap_for: Callable[[ModelCall], Tap],
) -> Tensor | None:
    """The clean picture that the loaded model sees in a cond's area, whatever its time range."""
    architecture, found = architecture_of(model), []

    def use(forward: Forward, call: Call) -> Tensor:
        call = own_call(call, slice(None))
        arguments = (call["input"], call["timestep"], call["c"], family_of(model).pads_left)
        own = ModelCall(architecture, *arguments, is_aside=True)
        with forward.snapshot(), tapped(own, [tap_for(own)]):
            found.append(forward.run(call))
        return found[0]

    always = {key: value for key, value in cond.items() if not key.startswith("timestep_")}
    ReadingPass(model, architecture, [], lambda _: ()).through_host(always, x, sigma, options, use)
    return found[0] if found else None


def picture_size(model: Patcher, latent: Tensor) -> tuple[int, int]:
    """Older hosts do not state their VAE's ratio."""
    form = model.get_model_object("latent_format")
    ratio = {3: 1, 128: 16}.get(form.latent_channels, getattr(form, "spacial_downscale_ratio", 8))
    return latent.shape[-2] * ratio, latent.shape[-1] * ratio


def _noise(latent: Tensor) -> Tensor:
    """The same for every picture of a batch."""
    noise = torch.randn(latent[:1].shape, generator=torch.Generator().manual_seed(0))
    return noise.expand_as(latent)
