"""Bind Prompt beside other ways to keep subjects apart, each through its own nodes."""

import importlib
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import nodes as host_nodes
import torch
from torch import Tensor

from .regions import Bench, Row
from .scenes import CUT_FLUX, MODELS, Scene
from .timing import race

# From FreeFuse's workflows: the share of the steps before it has its masks, and its two biases.
_FREEFUSE = {"SDXL": (10 / 30, 5.0, 7.0), "Flux": (5 / 28, 5.0, 1.0)}
_FREEFUSE_BLOCK = 18  # of Flux, where it reads them
SCENES = [Scene(model, subjects=n) for model in ("SDXL", "Flux.1", CUT_FLUX) for n in (2, 4)]


def against_rivals(folder: Path, bench: Bench) -> list[Row]:
    freefuse = _part_of(folder / "FreeFuse" / "freefuse_comfyui", "nodes")
    ppm = _part_of(folder / "ComfyUI-ppm", "src.nodes_ppm.attention_couple_ppm")

    def measure(scene: Scene, model: Any) -> Row:
        runs = scene.contenders(model) | {"freefuse": partial(_freefuse, freefuse, scene, model)}
        if scene.model == "SDXL":  # it has no form for joint attention
            runs["couple"] = partial(_couple, ppm, scene, model)
        runs["masked"] = partial(_masked, scene, model)
        return race(runs, bench.rounds)

    return bench.table(SCENES, measure)


def _part_of(pack: Path, module: str) -> Any:
    """A pack's own `__init__.py` is left out, since it may change the host."""
    if not pack.is_dir():
        sys.exit(f"{pack} is missing. docs/benchmarks.md says what belongs in --rivals.")
    sys.modules.setdefault(pack.name, ModuleType(pack.name)).__path__ = [str(pack)]
    try:
        return importlib.import_module(f"{pack.name}.{module}")
    except ImportError as error:
        sys.exit(f"{pack.name} does not load ({error}). Set COMFYUI_DIR to a newer ComfyUI.")


def _columns(scene: Scene) -> Tensor:
    """Masks (S, 1, H, W), as a user would draw them."""
    owner = torch.arange(scene.side) * scene.subjects // scene.side
    masks = owner == torch.arange(scene.subjects)[:, None, None, None]
    return masks.expand(-1, -1, scene.side, -1).float()


@torch.inference_mode()
def _freefuse(nodes: Any, scene: Scene, model: Any) -> Tensor:
    """With no LoRAs, which is its cheapest. Its masks follow the seed, so each run finds them."""
    share, rival, own = _FREEFUSE[MODELS[scene.model].kind]
    tokens = {f"subject{at}": [list(span)] for at, span in enumerate(scene.spans)}
    data = {
        "adapters": [{"name": name} for name in tokens],
        "concepts": dict.fromkeys(tokens, "words"),
        "token_pos_maps": tokens,
        "settings": {"enable_background": False},
    }
    inputs = (model, scene.positive, scene.negative, scene.latent, data)
    sampling = (0, scene.steps, round(share * scene.steps), scene.cfg, "euler", "simple")
    block = min(_FREEFUSE_BLOCK, MODELS[scene.model].config.get("depth", 1) - 1)
    with redirect_stdout(sys.stderr):
        first, masks, _ = nodes.FreeFusePhase1Sampler().collect_masks(
            *inputs, *sampling, block, block
        )
        if not masks.get("similarity_maps"):
            sys.exit("FreeFuse found no masks; its message is above.")
        (patched,) = nodes.FreeFuseMaskApplicator().apply_masks(
            first, masks, data, bias_scale=rival, positive_bias_scale=own, bias_blocks="all"
        )
        return scene.sample(patched, scene.positive)


@torch.inference_mode()
def _couple(ppm: Any, scene: Scene, model: Any) -> Tensor:
    """The whole prompt is the base, and counts everywhere."""
    masks = _columns(scene)
    inputs = {"model": model, "base_cond": scene.positive, "base_mask": torch.ones_like(masks[0])}
    for number, (own, mask) in enumerate(zip(scene.apart, masks, strict=True), 1):
        inputs |= {f"cond_{number}": own, f"mask_{number}": mask}
    (patched,) = ppm.AttentionCouplePPM.execute(**inputs).args
    return scene.sample(patched, scene.positive)


def _masked(scene: Scene, model: Any) -> Tensor:
    """The host's own way: one conditioning for each subject, and one for the scene."""
    set_mask = host_nodes.ConditioningSetMask().append
    pairs = zip(scene.apart, _columns(scene), strict=True)
    masked = [set_mask(own, mask, "default", 1.0)[0][0] for own, mask in pairs]
    return scene.sample(model, [*scene.positive, *masked])
