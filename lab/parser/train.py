"""Trains the built-in extractor: `python dev.py train builtin DATA PROMPTS`."""

import argparse
import json
import random
import sys
from collections import defaultdict
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F

from ...binding.extract import builtin
from ...binding.extract.network import ARCS, EMBEDDING, Network
from ...binding.extract.prompt import sentences
from ...binding.spec import Spec
from .corpus import Corpus, Example

PIECES_FROM = "sentence-transformers/all-MiniLM-L6-v2"
PARSES = Path(__file__).parents[1] / ".dev" / "parses"
BATCH_TOKENS = 500
LEARNING_RATE = 2.5e-3
WORD_DROPOUT = 0.04


def new_network() -> tuple[Network, list[str]]:
    """A network on MiniLM's ASCII word pieces, reduced to their principal components."""
    tokenizer = json.loads(Path(hf_hub_download(PIECES_FROM, "tokenizer.json")).read_bytes())
    ids = {
        p: i for p, i in tokenizer["model"]["vocab"].items() if p.isascii() and "[unused" not in p
    }
    weights = load_file(hf_hub_download(PIECES_FROM, "model.safetensors"))
    table = F.normalize(weights["embeddings.word_embeddings.weight"][list(ids.values())])
    table = table - table.mean(0)
    table = table @ torch.linalg.svd(table, full_matrices=False).Vh[:EMBEDDING].T
    table = table / table.std()
    network = Network(list(ids))
    network.embeddings.scale = (table.abs().amax(1, keepdim=True) / 127).half().float()
    network.embeddings.table = (
        (table / network.embeddings.scale).round().clamp(-127, 127).to(torch.int8)
    )
    return network, list(ids)


def batches(examples: list[Example], rng: random.Random) -> list[list[Example]]:
    """Sentences of one length go together, so nothing is padded."""
    by_length = defaultdict(list)
    for example in rng.sample(examples, len(examples)):
        by_length[len(example.words)].append(example)
    found = [
        group[at : at + BATCH_TOKENS // length]
        for length, group in by_length.items()
        for at in range(0, len(group), BATCH_TOKENS // length)
    ]
    return rng.sample(found, len(found))


def batch_loss(network: Network, batch: list[Example]) -> Tensor:
    tags = torch.tensor([example.tags for example in batch])
    words = network.embeddings([word for e in batch for word in e.words]).unflatten(0, tags.shape)
    logits, states = network(words * (torch.rand(*tags.shape, 1) > WORD_DROPOUT))
    kind = (tags + 1) // 2  # 0 outside, then from 1 as KINDS
    last = (tags > 0) & (F.pad(tags[:, 1:], (0, 1)) != 2 * kind)
    ends_entity = last & (kind == 1)
    sources = torch.stack([last & (kind == 2), last & (kind == 3), last & (kind == 3)], 1)
    wanted = torch.zeros(len(batch), len(ARCS), tags.shape[1], tags.shape[1])
    for row, example in enumerate(batch):
        for arc in example.arcs:
            wanted[(row, *arc)] = 1
    scored = sources[..., None] & ends_entity[:, None, None]
    arcs = network.arcs(states, ends_entity)[scored]
    arc_loss = F.binary_cross_entropy_with_logits(arcs, wanted[scored], reduction="sum")
    return (F.cross_entropy(logits.mT, tags, reduction="sum") + arc_loss) / BATCH_TOKENS


def share_right(network: Network, specs: list[Spec]) -> float:
    return sum(builtin.read(s.prompt, sentences(s.prompt), network) == s for s in specs) / len(
        specs
    )


def train(corpus: Corpus, epochs: int) -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    rng = random.Random(0)
    network, vocabulary = new_network()
    optimiser = torch.optim.AdamW(
        network.parameters(), betas=(0.9, 0.98), weight_decay=0.02, fused=True
    )
    for epoch in range(epochs):
        # The model-made labels teach breadth; the cleaner data has the last word.
        work = batches(corpus.epoch(modelled_share=0.6 if epoch < epochs - 2 else 0.25), rng)
        network.train()
        for step, batch in enumerate(work):
            done = (epoch + step / len(work)) / epochs
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(
                0.02 + 50 * done, 1, 1.5 * (1 - done)
            )
            optimiser.zero_grad()
            batch_loss(network, batch).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimiser.step()
        right = share_right(network.eval(), corpus.held_out)
        print(f"epoch {epoch + 1}: {right:.1%} of held-out captions exactly right", file=sys.stderr)
    state = {k: v.half() if v.is_floating_point() else v for k, v in network.state_dict().items()}
    save_file(state, builtin.WEIGHTS, {"vocabulary": "\n".join(vocabulary)})


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="dev.py train builtin", description=__doc__)
    parser.add_argument("data", type=Path, help="folder with factual/, compbench/ and abc-6k.txt")
    parser.add_argument("prompts", type=Path, help="unlabelled prompts by real users, one a line")
    parser.add_argument("--spacy", default="en_core_web_trf", help="name or folder of the model")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args(argv)
    train(Corpus(args.data, args.prompts, args.spacy, PARSES), args.epochs)
