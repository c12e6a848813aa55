"""Bindings inside a conditioning: storing them, and checking that they still hold."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import BindingError
from ...guidance.targets import Targets
from ...spec import Spec
from ...spec.breaks import BREAK
from ..types import Clip, Cond, Conditioning
from .recognition import TOLERANCE, recognise
from .targets import locate_targets
from .tokens import CLIPS, LLAMA, T5_IDS, Encoded, locate_prompt, tokenize, without_tags

KEY = "semantic_bindings"
NO_BINDINGS = (
    "The positive conditioning has no bindings. Put Bind Prompt in place of the positive "
    "CLIP Text Encode."
)


@dataclass(frozen=True, eq=False)
class Bindings:
    """One prompt's targets, and the stretch of conditioning that they were made for.

    The host's nodes copy a conditioning's dict onto other tensors, so the stretch is checked.
    """

    spec: Spec
    targets: Targets
    notes: tuple[str, ...]
    encoded: Tensor
    text: str  # the prompt, with spaces for any tags that the encoder took out
    is_chunked: bool = False  # BREAK starts a new CLIP chunk
    is_exact: bool = True  # the stretch is the text's own encoding, with nothing around the words
    is_whole: bool = False  # some positions follow the tensor, which therefore must not grow
    offset: int = 0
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
        return torch.equal(
            (tensor if self.is_whole else self.stretch(tensor)).to(self.encoded), self.encoded
        )


class Own(NamedTuple):
    """A prompt as this pack encodes it."""

    text: str  # as long as the prompt
    is_chunked: bool
    conditioning: Conditioning
    encoders: list[Encoded]


def encode_tokens(clip: Clip, tokens: dict[str, Any]) -> Conditioning:
    """`tokens` may have word ids, and options beside the encoders' chunks."""
    lists = {key: chunks for key, chunks in tokens.items() if isinstance(chunks, list)}
    pairs = {key: [[entry[:2] for entry in c] for c in chunks] for key, chunks in lists.items()}
    return clip.encode_from_tokens_scheduled(tokens | pairs)


def own_encoding(clip: Clip, text: str, is_chunked: bool) -> Own:
    spelt, tokens = tokenize(clip, text, is_chunked)
    encoded = encode_tokens(clip, tokens)
    return Own(
        text, is_chunked, encoded, locate_prompt(clip, spelt, tokens, encoded[0][0].shape[1])
    )


def encode(
    clip: Clip,
    spec: Spec,
    annotate: Conditioning | None = None,
    is_chunked: bool = False,
    prepare: Callable[[Bindings, list[Encoded]], Bindings] = lambda bindings, _: bindings,
) -> Conditioning:
    """CLIP Text Encode's result with bindings, or `annotate` with bindings where the text lies."""

    def bind(own: Own, encoders: list[Encoded], tensor: Tensor) -> Bindings:
        targets, notes = locate_targets(encoders, spec)
        is_exact, is_whole = encoders is own.encoders, any(e.key == "llama" for e in encoders)
        bindings = Bindings(
            spec, targets, notes, tensor, own.text, own.is_chunked, is_exact, is_whole
        )
        return prepare(bindings, encoders)

    if annotate is None:
        own = own_encoding(clip, spec.prompt, is_chunked)
        bindings = bind(own, own.encoders, own.conditioning[0][0])
        return [[t, e | {KEY: (replace(bindings, encoded=t),)}] for t, e in own.conditioning]
    tried = []
    for own in _readings(clip, spec.prompt):
        places = [[*_places(own, *pair)] for pair in annotate]
        if any(places):
            bindings = bind(own, own.encoders, own.conditioning[0][0])
            found = [[replace(bindings, offset=at, encoded=t) for at, t in each] for each in places]
            return [*map(_with_bindings, annotate, found)]
        tried.append(own)
    for own in reversed(tried):
        seen = [(recognise(own.encoders, own.text, own.conditioning[0], p), p[0]) for p in annotate]
        if any(encoders for encoders, _ in seen):
            found = [[bind(own, encoders, t)] if encoders else [] for encoders, t in seen]
            return [*map(_with_bindings, annotate, found)]
    raise BindingError(
        f'The conditioning does not hold the words "{spec.prompt[:60]}". Give this node the '
        "text that the other node encodes, from its first word on, and the same CLIP (LoRAs and "
        "clip skip too). Or disconnect `conditioning`, and this node encodes the text itself."
    )


def _readings(clip: Clip, prompt: str) -> Iterator[Own]:
    """Other encoders may take out LoRA tags, and start a new chunk at BREAK."""
    for text in dict.fromkeys([prompt, without_tags(prompt)]):
        yield (own := own_encoding(clip, text, False))
        if BREAK.search(text) and all(encoder.key in CLIPS for encoder in own.encoders):
            yield own_encoding(clip, text, True)


def _places(own: Own, tensor: Tensor, extra: Cond) -> Iterator[tuple[int, Tensor]]:
    """The offset and the stretch, wherever a conditioning holds the very same encoding."""
    for mine, beside in own.conditioning:
        keys = [key for key in (T5_IDS, LLAMA) if key in beside]
        if keys and (mine.shape != tensor.shape or not _same(beside[keys[0]], extra.get(keys[0]))):
            continue
        yield from ((at, tensor[:, at : at + mine.shape[1]]) for at in find_encoding(mine, tensor))


def _same(own: Tensor, other: Tensor | None) -> bool:
    if other is None or own.shape != other.shape:
        return False
    return bool((own - other).float().norm() <= TOLERANCE * own.float().norm())


def _with_bindings(pair: list[Any], found: list[Bindings]) -> list[Any]:
    """Earlier bindings stay, unless they are for the same text."""
    tensor, extra = pair
    new = {bindings.offset: bindings for bindings in found}

    def stays(old: Bindings) -> bool:
        is_replaced = old.is_exact and found[0].is_exact and old.offset in new
        return old.holds_for(tensor) and not is_replaced and old.spec.prompt != found[0].spec.prompt

    if not found:
        return [tensor, extra]
    return [tensor, extra | {KEY: (*filter(stays, extra.get(KEY, ())), *new.values())}]


def find_encoding(own: Tensor, tensor: Tensor) -> list[int]:
    """The offsets at which `tensor` holds `own`."""
    length = own.shape[1]
    if own.shape[2] != tensor.shape[2] or length > tensor.shape[1]:
        return []
    own, tensor = own.float(), tensor.to(own.device).float()

    def close(a: Tensor, b: Tensor) -> Tensor:
        return ((a - b).norm(dim=-1) <= TOLERANCE * b.norm(dim=-1)).all(0)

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
