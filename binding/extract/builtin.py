"""The built-in extractor (docs/extractor.md)."""

from collections import defaultdict
from collections.abc import Collection
from functools import cache
from itertools import product
from pathlib import Path

import torch
from safetensors import safe_open

from ..spec import Span, Spec
from .network import KINDS, Network
from .prompt import Token, is_latin

WEIGHTS = Path(__file__).with_name("builtin.safetensors")
_LEAST_LOGIT = -2.0  # below this, even the likeliest entity is not taken for an arc's end

Found = dict[str, dict[int, Span]]  # by kind, then by last token


@cache
def load() -> Network:
    # On the meta device, making the layers draws none of the host's random numbers.
    with safe_open(WEIGHTS, "pt") as file:
        with torch.device("meta"):
            network = Network(file.metadata()["vocabulary"].split("\n"))
        state = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    network.load_state_dict(state, assign=True)
    network.float()
    return network.eval()


@torch.inference_mode()
def read(prompt: str, sentences: list[list[Token]], network: Network | None = None) -> Spec:
    network = network or load()
    by_length: dict[int, list[list[Token]]] = defaultdict(list)
    for sentence in sentences:
        if any(token.span and is_latin(token.text) for token in sentence):
            by_length[len(sentence)].append(sentence)
    entities: set[Span] = set()
    attributes: set[tuple[Span, Span]] = set()
    relations: set[tuple[Span, Span, Span]] = set()
    for length, batch in by_length.items():
        words = network.embeddings([token.text for sentence in batch for token in sentence])
        tags, states = network(words.unflatten(0, (-1, length)))
        spans = [_spans(*pair) for pair in zip(batch, tags.argmax(2).tolist(), strict=True)]
        ends = torch.tensor([[i in found["entity"] for i in range(length)] for found in spans])
        for found, (owner, subject, object_) in zip(
            spans, network.arcs(states, ends).numpy(), strict=True
        ):
            things, links = found["entity"], found["relation"]
            entities.update(things.values())
            for end, span in found["attribute"].items():
                attributes.update((e, span) for e in _ends(owner[end].tolist(), things, links))
            for end, span in found["relation"].items():
                pairs = product(
                    _ends(subject[end].tolist(), things, links),
                    _ends(object_[end].tolist(), things),
                )
                relations.update((s, span, o) for s, o in pairs if s != o)
    return Spec(prompt, frozenset(entities), frozenset(attributes), frozenset(relations))


def _spans(sentence: list[Token], tags: list[int]) -> Found:
    found: Found = {kind: {} for kind in KINDS}
    kind: str | None = None
    last = None
    for i, (token, tag) in enumerate(zip(sentence, tags, strict=True)):
        previous, kind = kind, KINDS[(tag - 1) // 2] if tag and token.text != "," else None
        if tag % 2 or kind != previous:
            last = None
        if kind and token.span and is_latin(token.text):
            start = token.span.start if last is None else found[kind].pop(last).start
            found[kind][i], last = Span(start, token.span.end), i
    return found


def _ends(
    logits: list[float], entities: dict[int, Span], links: Collection[int] = ()
) -> list[Span]:
    """The entities that an arc more likely reaches than not, or else the likeliest.

    Several share one only as a list, "a cat and a dog": with none of `links` between them.
    """
    best = max(entities, key=logits.__getitem__, default=0)
    least = max(min(logits[best], 0.0), _LEAST_LOGIT)
    return [
        span
        for end, span in entities.items()
        if logits[end] >= least and not any(min(end, best) < at < max(end, best) for at in links)
    ]
