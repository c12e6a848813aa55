"""Bindings inside a conditioning: storing them, and checking that they still hold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...errors import BindingError
from ...guidance.targets import Targets
from ...spec import Spec
from ..types import Clip, Cond, Conditioning
from .targets import locate_targets
from .tokens import Chunks, Encoded, locate_prompt, tokenize

KEY = "semantic_bindings"
NO_BINDINGS = (
    "The positive conditioning has no bindings. Make it with Extract Bindings and Encode "
    "Bindings, in place of CLIP Text Encode."
)
_TOLERANCE = 1e-2  # per token; a GPU may not encode the same text to the same bits twice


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
    is_chunked: bool = False  # BREAK starts a new CLIP chunk
    # By kind of request: the last one made for this prompt, and what it has prepared.
    prepared: Mapping[type, tuple[object, Any]] = field(default_factory=dict)

    def carrying(self, request: object, value: Any) -> "Bindings":
        return replace(self, prepared={**self.prepared, type(request): (request, value)})

    def prepared_by(self, request: object) -> Any:
        """None if the prompt has been bound again since, or a later node has taken over."""
        owner, value = self.prepared.get(type(request), (None, None))
        return value if owner is request else None

    def stretch(self, tensor: Tensor) -> Tensor:
        return tensor[:, self.offset : self.offset + self.encoded.shape[1]]

    def holds_for(self, tensor: Tensor) -> bool:
        return torch.equal(self.stretch(tensor).to(self.encoded), self.encoded)


def encode_tokens(clip: Clip, tokens: dict[str, Chunks]) -> Conditioning:
    pairs = {key: [[entry[:2] for entry in c] for c in chunks] for key, chunks in tokens.items()}
    return clip.encode_from_tokens_scheduled(pairs)


def encode(
    clip: Clip,
    spec: Spec,
    annotate: Conditioning | None = None,
    is_chunked: bool = False,
    prepare: Callable[[Bindings, list[Encoded]], Bindings] = lambda bindings, _: bindings,
) -> Conditioning:
    """CLIP Text Encode's result with bindings, or `annotate` with bindings where the text lies."""
    text, tokens = tokenize(clip, spec.prompt, is_chunked)
    encoded = encode_tokens(clip, tokens)
    encoders = locate_prompt(clip, text, tokens, encoded[0][0].shape[1])
    targets, notes = locate_targets(encoders, spec)
    bindings = prepare(Bindings(spec, targets, notes, encoded[0][0], 0, is_chunked), encoders)
    if annotate is None:
        return [[t, extra | {KEY: (replace(bindings, encoded=t),)}] for t, extra in encoded]
    out, matched = [], False
    for tensor, extra in annotate:
        found = {b.offset: b for b in extra.get(KEY, ()) if b.holds_for(tensor)}
        offsets = [(at, own.shape[1]) for own, _ in encoded for at in find_encoding(own, tensor)]
        for at, length in offsets:
            found[at] = replace(bindings, encoded=tensor[:, at : at + length], offset=at)
        out.append([tensor, extra | {KEY: tuple(found.values())} if offsets else extra])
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


def area_of(cond: Cond, latent: Tensor) -> tuple[int, int]:
    """The height and width of the part of a latent that a cond applies to."""
    height, width = latent.shape[-2:]
    if area := cond.get("area"):
        (rows, columns), (top, left) = area[: len(area) // 2][-2:], area[-2:]
        return min(rows, height - top), min(columns, width - left)
    return height, width


@dataclass(frozen=True)
class Bound:
    """What the positive conds of a run have to bind."""

    targets: list[tuple[Cond, Targets]]
    notes: tuple[str, ...]  # from reading and encoding the prompts
    has_zeroed_part: bool
    has_plain_part: bool


def bound_in(conds: list[Cond]) -> Bound | None:
    """None if no cond has bindings."""
    if not any(KEY in cond for cond in conds):
        return None
    found, zeroed, plain = [], False, False
    notes: list[str] = []
    for cond in conds:
        targets, tensor, marked = Targets(), cond["cross_attn"], cond.get(KEY, ())
        live = live_bindings(tensor, marked)
        for bindings in live:
            targets = targets.extended(bindings.targets, bindings.offset)
            notes += bindings.notes
        zeroed |= len(live) < len(marked)
        plain |= sum(bindings.encoded.shape[1] for bindings in marked) < tensor.shape[1]
        if targets.entities:
            found.append((cond, targets))
    return Bound(found, tuple(dict.fromkeys(notes)), zeroed, plain)
