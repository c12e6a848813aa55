"""The methods of the quality benchmark, and sampling a proving-ground model with one."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import nodes as host_nodes
import torch
from torch import Tensor

from ...binding.extract import extract
from ...binding.guidance.paper import PAPER_TERMS
from ...binding.guidance.presets import PRESETS, Preset, Settings
from ...binding.guidance.step import Step
from ...binding.methods.rbind import with_rbind
from ...binding.methods.regions import bind, offer
from ...binding.methods.structure import with_structure
from ..ground.scenes import SIDE
from ..ground.worlds import Caption
from .baselines import SynGen

SAMPLING = {"steps": 20, "cfg": 3.0, "sampler_name": "euler", "scheduler": "normal"}


@dataclass(frozen=True)
class Method:
    preset: Preset | None = None
    settings: Settings = field(default_factory=Settings)
    structure: bool = False
    regions: bool = False  # Bind Prompt, as it comes
    # Only for published methods: by model, the step that did best in `bench quality --tune`.
    steps: dict[str, float] = field(default_factory=dict)


_PAPER = Method(PRESETS["paper"], steps={"unet_grounded": 1.5, "unet": 1.0, "mmdit": 0.4})


def _ablation(weights: tuple[int, ...]) -> tuple[str, Method]:
    named = {term.name: weight for term, weight in zip(PAPER_TERMS, weights, strict=True)}
    return "+".join(filter(named.get, named)), replace(_PAPER, settings=Settings(named))


METHODS = {
    "plain": Method(),
    "regions": Method(regions=True),
    "balanced": Method(PRESETS["balanced"]),
    "fast": Method(PRESETS["fast"]),
    "best": Method(PRESETS["best"]),
    # What each addition is worth alone: the updates, and the choice of noise.
    "updates": Method(replace(PRESETS["balanced"], regions=False)),
    "noise": Method(
        replace(PRESETS["best"], regions=False, step=Step("percent", 0), marks=(0.02,))
    ),
    "paper": _PAPER,
    "structure": Method(structure=True),
    # With `paper`, which has all three losses, these are the seven rows of the paper's ablation.
    **dict(_ablation(weights) for weights in product((1, 0), repeat=3) if 0 < sum(weights) < 3),
    "syngen": Method(
        replace(PRESETS["paper"], terms=(SynGen,)),
        steps={"unet_grounded": 4, "unet": 6, "mmdit": 1.2},
    ),
}


@torch.inference_mode()
def draw(
    model: Any,
    clip: Any,
    method: Method,
    own: Settings,
    caption: Caption,
    seed: int,
    count: int,
    **sampling: Any,
) -> Tensor:
    """Pictures (count, SIDE, SIDE, 3) from -1 to 1, through the stock KSampler."""
    if method == METHODS["plain"]:
        (positive,) = host_nodes.CLIPTextEncode().encode(clip, str(caption))
    else:
        spec = extract(str(caption))
        positive = bind(clip, spec, 1.0)[0] if method.regions else offer(clip, spec)
    if method.structure:
        model, positive, _ = with_structure(model, clip, positive, "auto", 1.0)
    if method.preset:
        settings = replace(own, weights=method.settings.weights)
        model = with_rbind(model, method.preset, 1.0, settings)
    (negative,) = host_nodes.CLIPTextEncode().encode(clip, "")
    empty = {"samples": torch.zeros(count, 3, SIDE, SIDE)}
    (latent,) = host_nodes.KSampler().sample(
        model, seed, positive=positive, negative=negative, latent_image=empty, **SAMPLING | sampling
    )
    return latent["samples"].movedim(1, -1).clamp(-1, 1)
