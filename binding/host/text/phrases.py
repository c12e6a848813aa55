"""Encoding each noun phrase alone, and realigning it with the full prompt."""

import torch
from torch import Tensor

from ...errors import BindingError
from ...spec import Span
from ..types import Clip
from .conditioning import Bindings, encode_tokens, find_encoding
from .tokens import Encoded, Entry, locate_prompt, tokenize


def encode_phrases(clip: Clip, bindings: Bindings, phrases: list[Span]) -> tuple[Tensor, Tensor]:
    """Per phrase, how it changes the prompt's sequence, and where it is written: (k, T, C)."""
    spec, full = bindings.spec, bindings.encoded[:1].float()
    text, tokens = tokenize(clip, spec.prompt, bindings.is_chunked)
    encoders = locate_prompt(clip, text, tokens, full.shape[1])
    size = encoders[0].tokenizer.max_length
    # Each phrase is one more chunk after the prompt's own, so all are encoded in one batch.
    chunks = {e.key: tokens[e.key][: full.shape[1] // size] for e in encoders}
    places = [[_places(e, e.within(phrase))[: size - 2] for e in encoders] for phrase in phrases]
    for row in places:
        for encoder, positions in zip(encoders, row, strict=True):
            chunks[encoder.key].append(_chunk(encoder, positions))
    scheduled = (tensor.to(full) for tensor, _ in encode_tokens(clip, chunks))
    encoded = next((t for t in scheduled if find_encoding(t[:, : full.shape[1]], full)), None)
    if encoded is None:
        raise BindingError(
            "This CLIP does not encode the prompt as the conditioning has it. Connect the same "
            "CLIP as for Encode Bindings (LoRAs and clip skip too)."
        )
    alone = encoded[0, full.shape[1] :].unflatten(0, (len(phrases), size))
    changes = full.new_zeros(len(phrases), *full.shape[1:])
    written = torch.zeros_like(changes, dtype=torch.bool)
    for i, row in enumerate(places):
        first = 0
        for encoder, at in sorted(zip(encoders, row, strict=True), key=lambda p: p[0].key != "l"):
            channels = slice(first, first := first + encoder.width)  # SDXL joins L, then G
            changes[i, at, channels] = alone[i, 1 : len(at) + 1, channels] - full[0, at, channels]
            written[i, at, channels] = True
    return changes, written


def _places(encoder: Encoded, words: set[int]) -> list[int]:
    """A phrase's positions: its words, and the punctuation and embeddings between them."""
    first, last = min(words, default=0), max(words, default=-1)
    return [at for at in range(first, last + 1) if at in encoder.entries]


def _chunk(encoder: Encoded, positions: list[int]) -> list[Entry]:
    """Some of the prompt's tokens, with their weights, as a prompt of their own."""
    tokenizer = encoder.tokenizer
    chunk = [(tokenizer.start_token, 1.0, 0), *(encoder.entries[at] for at in positions)]
    chunk.append((tokenizer.end_token, 1.0, 0))
    return chunk + [(tokenizer.pad_token, 1.0, 0)] * (tokenizer.max_length - len(chunk))
