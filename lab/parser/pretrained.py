"""The subject network before training: an English encoder that has been lent Chinese words."""

import json
import re
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModel

from ...binding.extract.prompt import HAN
from ...binding.extract.subject_network import WINDOW, SubjectNetwork

BILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_NEIGHBOURS = 4
_PARTS = {
    "out": "attention.output.dense", "norm1": "attention.output.LayerNorm",
    "up": "intermediate.dense", "down": "output.dense", "norm2": "output.LayerNorm",
}  # fmt: skip


def new_network(encoder: str, layers: int, cache: Path) -> SubjectNetwork:
    weights = load_file(hf_hub_download(encoder, "model.safetensors"))
    kept = re.compile(r"(?!\[unused)[ -~\u00b6\u2013\u2014]+").fullmatch
    ids = {entry: i for entry, i in _vocabulary(encoder).items() if kept(entry)}
    table = weights["embeddings.word_embeddings.weight"][list(ids.values())]
    if not cache.exists():
        cache.parent.mkdir(parents=True, exist_ok=True)
        torch.save(_translations(list(ids)), cache)
    chinese, nearest, shares = torch.load(cache)
    lent = F.normalize((table[nearest] * shares[..., None]).sum(1)) * table.norm(dim=1).median()

    network = SubjectNetwork([*ids, *chinese], layers)
    positions = weights["embeddings.position_embeddings.weight"][: WINDOW + 1]
    state = {
        "table": torch.cat([table, lent]),
        "positions": positions + weights["embeddings.token_type_embeddings.weight"][0],
    }
    for kind in ("weight", "bias"):
        state[f"norm.{kind}"] = weights[f"embeddings.LayerNorm.{kind}"]
        for at in range(layers):
            source = f"encoder.layer.{at}"
            state[f"layers.{at}.qkv.{kind}"] = torch.cat(
                [weights[f"{source}.attention.self.{p}.{kind}"] for p in ("query", "key", "value")]
            )
            for ours, theirs in _PARTS.items():
                state[f"layers.{at}.{ours}.{kind}"] = weights[f"{source}.{theirs}.{kind}"]
    network.load_state_dict(state, strict=False)
    return network


def _vocabulary(model: str) -> dict[str, int]:
    entries = json.loads(Path(hf_hub_download(model, "tokenizer.json")).read_bytes())
    found = entries["model"]["vocab"]
    return found if isinstance(found, dict) else {entry: i for i, (entry, _) in enumerate(found)}


@torch.no_grad()
def _translations(english: list[str]) -> tuple[list[str], Tensor, Tensor]:
    """Chinese words, each with the English entries nearest in meaning and their shares."""
    vocabulary, model = _vocabulary(BILINGUAL), AutoModel.from_pretrained(BILINGUAL).bfloat16()

    def meanings(rows: list[list[int]]) -> Tensor:
        ids = torch.tensor([[vocabulary["<s>"], *row, vocabulary["</s>"]] for row in rows])
        states = torch.cat([model(part).last_hidden_state.mean(1) for part in ids.split(512)])
        return F.normalize(states.float() - states.float().mean(0))

    words = [w for w in vocabulary if HAN.fullmatch(w) and len(w) <= 4]
    chinese = [w for rank, w in enumerate(words) if len(w) == 1 or rank < 6000]
    whole = [i for i, w in enumerate(english) if w.isalpha() and f"\u2581{w}" in vocabulary]
    targets = meanings([[vocabulary[f"\u2581{english[i]}"]] for i in whole])
    likeness = meanings([[vocabulary[w]] for w in chinese]) @ targets.T
    best, nearest = likeness.topk(_NEIGHBOURS)
    return chinese, torch.tensor(whole)[nearest], (20 * best).softmax(1)
