"""Trains a proving-ground model and its text encoder: `python dev.py train NAME`."""

import argparse
import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ...binding.host.attention.calls import ModelCall
from ...binding.host.attention.reading import Reader
from ...binding.host.attention.taps import tapped
from ...binding.host.models import architecture_of
from . import counts, examples, models, scenes
from .muon import Muon

BATCH = 32
LEARNING_RATE = 3e-3
GROUNDING_WEIGHT = 0.01
_FROZEN_CAPTIONS = 8000  # a real text encoder is slow, so each of these is encoded once


@dataclass
class Batch:
    pictures: Tensor  # (B, 3, SIDE, SIDE)
    context: Tensor  # (B, T, C)
    regions: Tensor  # (B, h, w, T): where each colour word and noun should look


def examples_of(recipe: models.Recipe) -> Callable[[], examples.Example]:
    rng = random.Random(recipe.seed)
    pool = [examples.training_caption(rng) for _ in range(_FROZEN_CAPTIONS if recipe.t5 else 0)]

    def example() -> examples.Example:
        if recipe.world is scenes:
            return examples.shapes_example(rng)
        if recipe.world is counts:
            return examples.counts_example(rng)
        caption = rng.choice(pool) if pool else examples.training_caption(rng)
        return examples.characters_example(rng, caption, recipe.true_captions)

    return example


def batches(
    recipe: models.Recipe, clip: Any, example: Callable[[], examples.Example]
) -> Iterator[Batch]:
    grid = scenes.SIDE // models.PATCH

    def ids(captions: Iterable[str]) -> Tensor:
        chunks = (next(iter(clip.tokenize(caption).values()))[0] for caption in captions)
        return torch.tensor([[token for token, _ in chunk] for chunk in chunks])

    frozen: dict[str, Tensor] = {}
    while True:
        drawn = [example() for _ in range(BATCH)]
        captions = [one.caption for one in drawn]
        if recipe.t5:
            if new := sorted(set(captions) - frozen.keys()):
                with torch.no_grad():
                    encoded = clip.cond_stage_model.t5xxl.transformer(ids(new), None)[0]
                frozen.update(zip(new, encoded, strict=True))
            context = torch.stack([frozen[caption] for caption in captions])
        else:
            context = models.text_encoder(clip)(ids(captions))[0]
        regions = np.zeros((BATCH, grid, grid, recipe.tokens), np.float32)
        for row, one in enumerate(drawn):
            for position, mask in one.looks.items():  # to CLIP, every word is one token
                region = mask.reshape(grid, models.PATCH, grid, models.PATCH).mean((1, 3))
                regions[row, :, :, position] = region / region.sum()
        pictures = torch.from_numpy(np.stack([one.picture for one in drawn]))
        yield Batch(pictures.permute(0, 3, 1, 2).contiguous(), context, torch.from_numpy(regions))


def initialise(parts: nn.Module) -> None:
    """The host leaves weights uninitialised. Each block starts as the identity."""
    zeroed = ("proj_out", "out_layers.3", "out.2", "adaLN_modulation.1", "final_layer.linear")
    for name, parameter in parts.named_parameters():
        layer, _, kind = name.rpartition(".")
        parameter.requires_grad_(True)
        if kind == "bias" or layer.endswith(zeroed):
            nn.init.zeros_(parameter)
        elif parameter.ndim == 1:
            nn.init.ones_(parameter)
        elif layer.endswith("embedding"):
            nn.init.normal_(parameter, std=1.0 if "token" in layer else 0.3)
        else:
            nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    for name, table in parts.named_buffers():
        if name.endswith("pos_embed"):
            side = torch.arange(math.isqrt(table.shape[1]), dtype=torch.float32)
            angles = torch.cartesian_prod(side, side) @ torch.randn(2, table.shape[2] // 2) * 0.6
            table.copy_(torch.cat([angles.sin(), angles.cos()], 1))
    allow_gradients(parts.get_submodule("text"))


def allow_gradients(text_encoder: nn.Module) -> None:
    for module in text_encoder.modules():
        if isinstance(module, nn.LayerNorm):  # the host's CLIP adds its residuals in place
            module.register_forward_pre_hook(lambda _, args: args[0].clone())


def batch_loss(recipe: models.Recipe, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """The denoising and grounding losses."""
    schedule, architecture = model.model_sampling, architecture_of(model)
    # Noise levels lean high, where the layout is decided.
    sigma = schedule.sigmas[(torch.rand(BATCH) ** 0.6 * (len(schedule.sigmas) - 1)).round().long()]
    noisy = schedule.noise_scaling(sigma, torch.randn_like(batch.pictures), batch.pictures)
    reader = Reader(architecture.choose(recipe.layers), stop=False)
    c: dict[str, Any] = {"c_crossattn": batch.context, "transformer_options": {}}
    with tapped(ModelCall(architecture, noisy, sigma, c), [reader]):
        clean = model.apply_model(noisy, sigma, **c)
    error = F.mse_loss(clean, batch.pictures, reduction="none").mean((1, 2, 3))
    # The velocity's error, so that low noise levels, where edges are drawn, count too.
    error = error * (sigma.clamp_min(0.3) ** -2 + (not recipe.joint))
    maps = reader.mean() + 1e-8
    columns = maps / maps.sum((1, 2), keepdim=True)
    return error.mean(), -(batch.regions * columns.log()).sum() / batch.regions.sum()


def train(name: str, steps: int) -> dict[str, Tensor]:
    """The moving average of the weights after `steps` steps."""
    recipe = models.RECIPES[name]
    torch.manual_seed(recipe.seed)
    torch.set_flush_denormal(True)
    model, clip = models.build_model(recipe), models.build_clip(recipe)
    parts = models.trainable(recipe, model, clip)
    initialise(parts)
    optimiser = Muon(parts)
    current = parts.state_dict()
    average = {key: value.clone() for key, value in current.items()}
    update_average = get_ema_multi_avg_fn(0.99)
    for step, batch in enumerate(islice(batches(recipe, clip, examples_of(recipe)), steps)):
        denoising, grounding = batch_loss(recipe, model, batch)
        parts.zero_grad()
        (denoising + GROUNDING_WEIGHT * grounding if recipe.grounded else denoising).backward()
        nn.utils.clip_grad_norm_(parts.parameters(), 1.0)
        optimiser.step(LEARNING_RATE * min((step + 1) / 50, 1, 2 * (1 - step / steps)))
        update_average(list(average.values()), list(current.values()), None)
        if step % 100 == 0:
            losses = f"denoising {denoising.item():.4f}, grounding {grounding.item():.2f}"
            print(f"{name}, step {step}: {losses}", file=sys.stderr)
    return average


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="dev.py train", description=__doc__)
    parser.add_argument("name", choices=models.RECIPES)
    parser.add_argument("--steps", type=int, help="default: those of the committed weights")
    args = parser.parse_args(argv)
    steps = args.steps or models.RECIPES[args.name].steps
    weights = {key: value.half() for key, value in train(args.name, steps).items()}
    save_file(weights, models.WEIGHTS / f"{args.name}.safetensors")
