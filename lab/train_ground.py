"""Trains a proving-ground model and its text encoder: `python dev.py train NAME`."""

import argparse
import math
import random
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..binding.host.capture import Capture, CrossCapture, JointCapture
from ..binding.host.families import Family
from ..binding.host.layers import choose_blocks
from .ground import models, scenes
from .muon import Muon

BATCH = 32
LEARNING_RATE = 3e-3
SHUFFLED_SHARE = 0.85  # captions whose colours are dealt out at random: the fault to be mended
EMPTY_SHARE = 0.1
GROUNDING_WEIGHT = 0.01


@dataclass
class Batch:
    pictures: Tensor  # (B, 3, SIDE, SIDE)
    ids: Tensor  # (B, T)
    regions: Tensor  # (B, h, w, T): where each colour word and noun should look


def describe(rng: random.Random, scene: list[scenes.Thing]) -> str:
    if rng.random() < EMPTY_SHARE:
        return ""
    colours = [thing.colour for thing in scene]
    if rng.random() < SHUFFLED_SHARE:
        rng.shuffle(colours)
    relation = None
    if len(scene) == 2 and rng.random() < 0.5:
        relation = rng.choice([r for r in scenes.RELATIONS if scene[0].is_placed(r, scene[1])])
    things = tuple(zip(colours, (thing.shape for thing in scene), strict=True))
    return str(scenes.Caption(things, relation))


def make_batch(rng: random.Random, clip: Any, tokens: int) -> Batch:
    pictures, ids = [], []
    grid, cells = scenes.SIDE // models.PATCH, (models.PATCH, models.PATCH)
    regions = np.zeros((BATCH, grid, grid, tokens), np.float32)
    for row in range(BATCH):
        scene = scenes.random_scene(rng, rng.choice([1, 2, 2, 2, 3, 3]))
        caption = describe(rng, scene)
        pictures.append(scenes.draw(scene))
        ids.append([token for token, _ in clip.tokenize(caption)["l"][0]])
        for thing in scene:
            region = scenes.mask_of(thing).reshape(grid, cells[0], grid, cells[1]).mean((1, 3))
            for position, word in enumerate(caption.split(), 1):  # every word is one token
                if word in (thing.colour, thing.shape):
                    regions[row, :, :, position] = region / region.sum()
    stacked = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous()
    return Batch(stacked, torch.tensor(ids), torch.from_numpy(regions))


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
    for module in parts.get_submodule("text").modules():
        if isinstance(module, nn.LayerNorm):  # the host's CLIP adds its residuals in place
            module.register_forward_pre_hook(lambda _, args: args[0].clone())


def batch_loss(recipe: models.Recipe, model: Any, clip: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """The denoising and grounding losses."""
    schedule, network = model.model_sampling, model.diffusion_model
    # Noise levels lean high, where the layout is decided.
    sigma = schedule.sigmas[(torch.rand(BATCH) ** 0.6 * (len(schedule.sigmas) - 1)).round().long()]
    noisy = schedule.noise_scaling(sigma, torch.randn_like(batch.pictures), batch.pictures)
    context = models.text_encoder(clip)(batch.ids)[0]
    family = Family(**recipe.family)
    blocks = choose_blocks(network, family, family.layers)
    capture: Capture = (
        JointCapture(network, blocks, noisy, {"c_crossattn": context}, stop=False)
        if family.joint_blocks
        else CrossCapture(blocks, recipe.tokens, stop=False)
    )
    options: dict[str, Any] = {}
    with capture.reading(options, None):
        clean = model.apply_model(noisy, sigma, c_crossattn=context, transformer_options=options)
    error = F.mse_loss(clean, batch.pictures, reduction="none").mean((1, 2, 3))
    # The velocity's error, so that low noise levels, where edges are drawn, count too.
    error = error * (sigma.clamp_min(0.3) ** -2 + (not family.joint_blocks))
    maps = capture.mean() + 1e-8
    columns = maps / maps.sum((1, 2), keepdim=True)
    return error.mean(), -(batch.regions * columns.log()).sum() / batch.regions.sum()


def train(name: str, steps: int) -> dict[str, Tensor]:
    """The moving average of the weights after `steps` steps."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    rng, recipe = random.Random(0), models.RECIPES[name]
    model, clip = models.build_model(recipe), models.build_clip(recipe)
    parts = models.trainable(model, clip)
    initialise(parts)
    optimiser = Muon(parts)
    current = parts.state_dict()
    average = {key: value.clone() for key, value in current.items()}
    update_average = get_ema_multi_avg_fn(0.99)
    for step in range(steps):
        denoising, grounding = batch_loss(recipe, model, clip, make_batch(rng, clip, recipe.tokens))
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
