"""The peer: one update of diffusers' Attend-and-Excite pipeline, on SD1.5 with random weights."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers import StableDiffusionAttendAndExcitePipeline as Pipeline
from diffusers import UNet2DConditionModel
from diffusers.pipelines.deprecated.stable_diffusion_attend_and_excite.pipeline_stable_diffusion_attend_and_excite import (  # noqa: E501
    AttentionStore,
)

from ..random_models import randomise


def peer_update(device: torch.device, dtype: torch.dtype) -> Callable[[], Any]:
    """The pipeline's own methods, in the order in which its sampling loop calls them."""
    with torch.device("meta"):
        unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    unet = randomise(unet.to_empty(device="cpu")).to(device, dtype)
    pipeline = Pipeline.__new__(Pipeline)  # its other parts take no part in an update
    vars(pipeline).update(unet=unet, attention_store=AttentionStore((16, 16)))
    pipeline.register_attention_control()
    text = torch.randn(1, 77, 768, device=device, dtype=dtype)

    def update() -> Any:
        latent = torch.randn(1, 4, 64, 64, device=device, dtype=dtype, requires_grad=True)
        unet(latent, 981, encoder_hidden_states=text)
        peaks = pipeline._aggregate_and_get_max_attention_per_token([3, 7])
        moved = pipeline._update_latent(latent, pipeline._compute_loss(peaks), 20.0).detach()
        pipeline.attention_store.reset()  # the pipeline holds this graph on, into the next update
        return moved

    return update
