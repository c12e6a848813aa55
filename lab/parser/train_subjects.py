"""Trains the built-in extractor's subject network: `python dev.py train subjects`."""

import argparse
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

from ...binding.extract import subjects
from ...binding.extract.pieces import MASK, Pieces, Vocabulary
from ...binding.extract.subject_network import (
    GOES_ON,
    PLACES,
    SCENE,
    STARTS,
    WINDOW,
    SubjectNetwork,
    may_start,
    padded,
    stretches,
)
from . import marks
from .composer import Composer
from .pretrained import new_network

TRANSLATIONS = Path(__file__).parents[2] / ".dev" / "translations.pt"
BATCH_PIECES = 900
ENCODER_RATE, HEAD_RATE = 1.6e-4, 1.5e-3
MASKED = 0.08
IGNORED = -100


class Example(NamedTuple):
    pieces: Pieces
    owners: list[int]
    names: list[int]
    places: list[int]


def example(marked: str, vocabulary: Vocabulary) -> Example:
    prompt, by_character = marks.parse(marked)
    pieces = vocabulary.cut(prompt, 2 * WINDOW)
    labels = [by_character[word.end - 1] for word in pieces.words]
    placed = {label.owner for label in labels if label.place}
    return Example(
        pieces,
        [label.owner for label in labels],
        [label.is_name for label in labels],
        # A place is learnt where it is said, and not at the subject's other mentions.
        [
            PLACES.index(x.place) if x.place or (x.owner and x.owner not in placed) else IGNORED
            for x in labels
        ],
    )


def batches(vocabulary: Vocabulary, rng: random.Random) -> Iterator[list[Example]]:
    """Prompts of like length go together, so little is padded."""
    composer, mask = Composer(rng), vocabulary.ids[MASK]
    while True:
        pool = [example(composer.prompt(), vocabulary) for _ in range(1500)]
        found: list[list[Example]] = [[]]
        for item in sorted(pool, key=lambda e: len(e.pieces.ids)):
            for at in item.pieces.firsts:
                if rng.random() < MASKED:
                    item.pieces.ids[at] = mask
            if len(item.pieces.ids) * len(found[-1]) > BATCH_PIECES:
                found.append([])
            found[-1] += [item] if item.owners else []
        yield from rng.sample(found, len(found))


def batch_loss(network: SubjectNetwork, batch: list[Example]) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        words = network([e.pieces for e in batch])
    owners = padded([e.owners for e in batch], -1)
    owned, changes = owners > 0, owners != F.pad(owners, (1, 0))[:, :-1]
    tags = torch.where(owned, torch.where(changes, STARTS, GOES_ON), SCENE)
    places = padded([e.places for e in batch], IGNORED)
    names = padded([e.names for e in batch]).float()
    loss = (
        F.cross_entropy(words.tags.mT, tags.masked_fill(owners < 0, IGNORED), reduction="sum")
        + 0.5 * F.cross_entropy(words.places.mT, places, reduction="sum")
        + 0.5 * F.binary_cross_entropy_with_logits(words.nouns, names, owned, reduction="sum")
    )
    if owned.any():
        cuts = changes | may_start(words.tags) | (torch.rand(owners.shape) < 0.015)
        stretch = stretches(owned, cuts | padded([e.pieces.after_stop for e in batch]).bool())
        logits = network.linker(words, stretch)
        owner = torch.zeros(logits.shape[:2], dtype=torch.long)
        owner.scatter_reduce_(1, stretch.clamp(min=0), owners, "amax")
        right = (owner[:, :, None] == owner[:, None]).tril(-1)
        right |= torch.diag_embed(~right.any(2))
        likelihood = logits.log_softmax(2).masked_fill(~right, -1e4).logsumexp(2)
        loss = loss - 3 * likelihood[owner > 0].sum()
    return loss / BATCH_PIECES


def train(network: SubjectNetwork, steps: int, seed: int) -> None:
    named = dict(network.named_parameters())
    heads = [n for n in named if n.startswith(("neighbours", "tagger", "linker", "shapes"))]
    groups = [
        {"params": [p for n, p in named.items() if n not in heads], "lr": ENCODER_RATE},
        {"params": [named[n] for n in heads], "lr": HEAD_RATE},
    ]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 60, 1, 1.4 * (1 - step / steps))
    )
    network.train()
    total = 0.0
    for step, batch in enumerate(batches(network.vocabulary, random.Random(seed)), 1):
        optimiser.zero_grad()
        loss = batch_loss(network, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        optimiser.step()
        schedule.step()
        total += loss.item()
        if step % 100 == 0:
            print(
                f"step {step}: loss {total / 100:.3f}, {time.process_time():.0f} s", file=sys.stderr
            )
            total = 0.0
        if step == steps:
            return


def save(network: SubjectNetwork, file: Path) -> None:
    """Large matrices are stored as bytes, with a scale per row."""
    state = {}
    for name, value in network.state_dict().items():
        if value.numel() > 100_000:
            scale = state[f"{name}{subjects.SCALE}"] = value.abs().amax(1, keepdim=True) / 127
            value = (value / scale).round().to(torch.int8)
        state[name] = value.half() if value.is_floating_point() else value
    about = {"vocabulary": "\n".join(network.vocabulary.ids), "layers": str(len(network.layers))}
    save_file(state, file, about)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="dev.py train subjects", description=__doc__)
    parser.add_argument("--encoder", default="intfloat/e5-small-v2")
    parser.add_argument("--layers", type=int, default=8, help="how many of its layers to keep")
    parser.add_argument("--resume", type=Path, help="weights to start from, and to average with")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=subjects.WEIGHTS)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)
    if args.resume:
        network = subjects.load(args.resume)
    else:
        network = new_network(args.encoder, args.layers, TRANSLATIONS)
    start = [parameter.detach().clone() for parameter in network.parameters()]
    train(network, args.steps, args.seed)
    if args.resume:  # the mean of the two is steadier than either
        for parameter, old in zip(network.parameters(), start, strict=True):
            parameter.detach().lerp_(old, 0.5)
    save(network, args.out)
