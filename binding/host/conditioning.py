"""Bindings inside a conditioning: storing them, and checking that they still hold."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import BindingError
from ..guidance.structure import Structure
from ..guidance.targets import Targets
from ..spec import Spec
from .tokens import Chunks, locate_prompt, locate_targets

KEY = "semantic_bindings"
NO_BINDINGS = (
    "The positive conditioning has no bindings. Make it with Extract Bindings and Encode "
    "Bindings, in place of CLIP Text Encode."
)
_TOLERANCE = 1e-2  # per token; a GPU may not encode the same text to the same bits twice

Conditioning = list[list[Any]]


@dataclass(frozen=True, eq=False)
class Bindings:
    """One prompt's targets, and the stretch of conditioning that they were made for.

    The host's nodes copy a conditioning's dict onto other tensors, so the stretch is checked.
    """

    spec: Spec
    targets: Targets
    notes: tuple[str, ...]
    encoded: Tensor
    offset: int = 0
    structure: Structure | None = None

    def stretch(self, tensor: Tensor) -> Tensor:
        return tensor[:, self.offset : self.offset + self.encoded.shape[1]]

    def holds_for(self, tensor: Tensor) -> bool:
        return torch.equal(self.stretch(tensor).to(self.encoded), self.encoded)


def encode_tokens(clip: Any, tokens: dict[str, Chunks]) -> Conditioning:
    pairs = {key: [[entry[:2] for entry in c] for c in chunks] for key, chunks in tokens.items()}
    return clip.encode_from_tokens_scheduled(pairs)


def encode(clip: Any, spec: Spec, annotate: Conditioning | None = None) -> Conditioning:
    """CLIP Text Encode's result with bindings, or `annotate` with bindings where the text lies."""
    tokens = clip.tokenize(spec.prompt, return_word_ids=True)
    encoded = encode_tokens(clip, tokens)
    encoders = locate_prompt(clip, spec.prompt, tokens, encoded[0][0].shape[1])
    targets, notes = locate_targets(encoders, spec)
    if annotate is None:
        return [[t, {**extra, KEY: (Bindings(spec, targets, notes, t),)}] for t, extra in encoded]
    out, matched = [], False
    for tensor, extra in annotate:
        found = {b.offset: b for b in extra.get(KEY, ()) if b.holds_for(tensor)}
        offsets = [(at, own.shape[1]) for own, _ in encoded for at in find_encoding(own, tensor)]
        for at, length in offsets:
            found[at] = Bindings(spec, targets, notes, tensor[:, at : at + length], at)
        out.append([tensor, {**extra, KEY: tuple(found.values())} if offsets else extra])
        matched |= bool(offsets)
    if not matched:
        raise BindingError(
            f'The conditioning does not hold "{spec.prompt[:60]}" as this CLIP encodes it. Give '
            "both the same text and the same CLIP (LoRAs and clip skip too), or disconnect "
            "`conditioning`."
        )
    return out


def find_encoding(own: Tensor, tensor: Tensor) -> list[int]:
    """The offsets at which `tensor` holds `own`."""
    length = own.shape[1]
    if own.shape[2] != tensor.shape[2] or length > tensor.shape[1]:
        return []
    own, tensor = own.float(), tensor.to(own.device).float()

    def close(a: Tensor, b: Tensor) -> Tensor:
        return ((a - b).norm(dim=-1) <= _TOLERANCE * b.norm(dim=-1)).all(0)

    starts = close(tensor[:, : tensor.shape[1] - length + 1], own[:, :1]).nonzero()[:, 0].tolist()
    return [at for at in starts if close(tensor[:, at : at + length], own).all()]


def live_bindings(tensor: Tensor, marked: tuple[Bindings, ...]) -> list[Bindings]:
    """Those that hold for a conditioning's tensor. Zeros are skipped; other changes are refused."""
    live = [bindings for bindings in marked if bindings.holds_for(tensor)]
    if any(bindings.stretch(tensor).any() for bindings in marked if bindings not in live):
        raise BindingError(
            "The conditioning was changed after Encode Bindings, by ConditioningAverage or a node "
            "like it, so its bindings no longer fit. Join prompts with ConditioningCombine or "
            "ConditioningConcat instead."
        )
    return live


def own_conds(guider: Any, name: str) -> list[dict[str, Any]]:
    """One of a guider's lists, less the copies that the host adds for the others' areas."""
    own = {cond["uuid"] for cond in guider.original_conds.get(name, [])}
    return [cond for cond in guider.conds.get(name) or [] if cond["uuid"] in own]


def positive_bindings(guider: Any) -> tuple[list[tuple[dict[str, Any], Targets]], list[str]] | None:
    """A guider's positive conds that have something to bind, and notes. None if none is marked."""
    conds = own_conds(guider, "positive")
    if not any(KEY in cond for cond in conds):
        return None
    bound = []
    notes: list[str] = []
    for cond in conds:
        targets, tensor, marked = Targets(), cond["cross_attn"], cond.get(KEY, ())
        live = live_bindings(tensor, marked)
        for bindings in live:
            targets = targets.extended(bindings.targets, bindings.offset)
            notes += bindings.notes
        if len(live) < len(marked):
            notes.append("Skipped the bindings of a conditioning that was zeroed out.")
        if sum(bindings.encoded.shape[1] for bindings in marked) < tensor.shape[1]:
            notes.append(
                "Part of the positive conditioning has no bindings and is not guided. To guide it, "
                "pass the conditioning through Encode Bindings with that part's text."
            )
        if targets.entities:
            bound.append((cond, targets))
    return bound, list(dict.fromkeys(notes))
