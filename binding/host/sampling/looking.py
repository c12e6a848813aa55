"""Looking at a finished latent: the model is loaded as for sampling, and no step is taken."""

from collections.abc import Callable
from typing import Any

import comfy.sample
import comfy.samplers
import torch
from torch import Tensor

from ..types import Cond, Conditioning, Options, Patcher
from .joining import without_requests
from .run import own_conds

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
    noise = torch.randn(latent[:1].shape, generator=torch.Generator().manual_seed(0))
    arguments = (noise.expand_as(latent), latent, comfy.samplers.KSAMPLER(sampler), sigmas)
    guider.sample(*arguments, disable_pbar=True, seed=0)
