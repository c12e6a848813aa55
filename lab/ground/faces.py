"""Trains the character LoRAs of the proving ground: `python dev.py train faces`.

As people train theirs: on pictures of the character alone, with some captions left out, in every
linear layer of the transformer blocks, and for the UNet in the text encoder too.
"""

import argparse
import random
import re
import sys
from dataclasses import replace
from functools import partial
from itertools import islice, product
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from . import characters, models
from .examples import EMPTY_SHARE, Example
from .train import allow_gradients, batch_loss, batches

MODELS = ("characters_unet", "characters_mmdit")
NOUN = "cat"
RANK, STEPS, LEARNING_RATE = 4, 250, 5e-3


def path_of(model: str, face: str) -> Path:
    return models.WEIGHTS / "loras" / f"{model}_{face}.safetensors"


def _portrait(rng: random.Random, face: str) -> Example:
    (who,) = characters.random_caption(rng, "one").characters
    scene = characters.random_scene(rng, characters.Caption((replace(who, noun=face),)), False)
    text = "" if rng.random() < EMPTY_SHARE else str(replace(who, noun=NOUN))
    return Example(text, characters.draw(scene), {})


def train(name: str, face: str) -> dict[str, Tensor]:
    """A file's tensors, under kohya's names."""
    recipe, seed = models.RECIPES[name], [*characters.FACES].index(face)
    torch.manual_seed(seed)
    patcher, clip, _ = models.load(name)
    models.trainable(recipe, patcher.model, clip).requires_grad_(False)
    parts = {"lora_unet": patcher.model.diffusion_model}
    if not recipe.joint:
        parts["lora_te"] = models.text_encoder(clip)
        allow_gradients(parts["lora_te"])
    tensors = {}
    for prefix, part in parts.items():
        for path, layer in part.named_modules():
            if isinstance(layer, nn.Linear) and re.search(r"_blocks\.\d+\.[a-z]|\.layers\.", path):
                down = torch.randn(RANK, layer.in_features) * layer.in_features**-0.5
                up, key = torch.zeros(layer.out_features, RANK), path.replace(".", "_")
                tensors[f"{prefix}_{key}.lora_down.weight"] = down.requires_grad_()
                tensors[f"{prefix}_{key}.lora_up.weight"] = up.requires_grad_()
                layer.register_forward_hook(lambda _, x, y, a=down, b=up: y + x[0] @ a.T @ b.T)
    optimiser = torch.optim.Adam(tensors.values(), LEARNING_RATE)
    portraits = batches(recipe, clip, partial(_portrait, random.Random(seed), face))
    for step, batch in enumerate(islice(portraits, STEPS)):
        loss, _ = batch_loss(recipe, patcher.model, batch)
        optimiser.zero_grad()
        loss.backward()
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * (1 - step / STEPS))
        optimiser.step()
        if step % 25 == 0:
            print(f"{name}, {face}, step {step}: {loss.item():.4f}", file=sys.stderr)
    return {key: tensor.detach().half() for key, tensor in tensors.items()}


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(prog="dev.py train faces", description=__doc__).parse_args(argv)
    for name, face in product(MODELS, characters.FACES):
        save_file(train(name, face), path_of(name, face))
