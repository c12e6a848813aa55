"""The methods of the quality benchmark, and sampling a proving-ground model with one."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import nodes as host_nodes
import torch
from torch import Tensor

from ...binding.extract import extract
from ...binding.guidance.presets import PRESETS, Preset, Settings
from ...binding.host.conditioning import encode
from ...binding.host.rbind import patch_model
from ...binding.host.structure import apply_structure
from ..ground.scenes import SIDE, Caption
from .baselines import AttendAndExcite, SynGen

SAMPLING = {"steps": 20, "cfg": 3.0, "sampler_name": "euler", "scheduler": "normal"}


@dataclass(frozen=True)
class Method:
    preset: Preset | None = None
    settings: Settings = field(default_factory=Settings)
    structure: bool = False
    # Multiples of the model's step, by model, from `bench quality --tune`.
    strength: dict[str, float] = field(default_factory=dict)


def _ablation(weights: tuple[int, ...]) -> tuple[str, Method]:
    name = "+".join(
        n for n, on in zip(("focus", "attribute", "relation"), weights, strict=True) if on
    )
    return name, Method(PRESETS["paper"], Settings((*weights, 0)))


METHODS = {
    "plain": Method(),
    **{name: Method(preset) for name, preset in PRESETS.items()},
    "structure": Method(structure=True),
    # With `paper`, which has all three losses, these are the seven rows of the paper's ablation.
    **dict(_ablation(weights) for weights in product((1, 0), repeat=3) if 0 < sum(weights) < 3),
    "attend-and-excite": Method(replace(PRESETS["paper"], losses=AttendAndExcite)),
    "syngen": Method(replace(PRESETS["paper"], losses=SynGen)),
}


@torch.inference_mode()
def draw(
    model: Any, clip: Any, method: Method, strength: float, caption: Caption, seed: int, count: int
) -> Tensor:
    """Pictures (count, SIDE, SIDE, 3) from -1 to 1, through the stock KSampler."""
    positive = encode(clip, extract(str(caption)))
    if method.structure:
        model, positive, _ = apply_structure(model, clip, positive, "auto", 1.0)
    if method.preset:
        model = patch_model(model, method.preset, strength, method.settings)
    (negative,) = host_nodes.CLIPTextEncode().encode(clip, "")
    empty = {"samples": torch.zeros(count, 3, SIDE, SIDE)}
    (latent,) = host_nodes.KSampler().sample(
        model, seed, positive=positive, negative=negative, latent_image=empty, **SAMPLING
    )
    return latent["samples"].movedim(1, -1).clamp(-1, 1)
