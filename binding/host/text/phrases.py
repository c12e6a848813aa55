"""Encoding each noun phrase alone, and realigning it with the full prompt."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import BindingError
from ...spec import Span
from ..types import Clip, Cond, Conditioning
from .conditioning import Bindings, encode_tokens, find_encoding, own_encoding
from .recognition import recognise
from .tokens import CLIPS, Chunks, Encoded, Entry


@dataclass(frozen=True, eq=False)
class Alone:
    """Phrases, each encoded as a prompt of its own."""

    texts: Conditioning
    # Per phrase and encoder: the channels, the rows in its text, and their places in the prompt's.
    places: list[list[tuple[slice, slice, list[int]]]]

    def changes(self, full: Tensor, texts: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Per phrase, how it changes the prompt's sequence, and where it is written: (k, T, C).

        The prompt and the texts are given as the model reads them.
        """
        changes = full.new_zeros(len(texts), *full.shape[1:], dtype=torch.float32)
        written = torch.zeros_like(changes, dtype=torch.bool)
        for i, (text, places) in enumerate(zip(texts, self.places, strict=True)):
            for channels, rows, at in places:
                changes[i, at, channels] = text[0, rows, channels].float() - full[0, at, channels]
                written[i, at, channels] = True
        return changes, written


def encode_phrases(clip: Clip, bindings: Bindings, extra: Cond, phrases: list[Span]) -> Alone:
    own, full = own_encoding(clip, bindings.text, bindings.is_chunked), (bindings.encoded, extra)
    if bindings.is_exact:
        same = (i for i, pair in enumerate(own.conditioning) if find_encoding(pair[0], full[0]))
        number, encoders = next(same, None), own.encoders
    else:
        number, encoders = 0, recognise(own.encoders, own.text, own.conditioning[0], full)
    if number is None or not encoders:
        raise BindingError(
            "This CLIP does not encode the prompt as the conditioning has it. Connect the same "
            "CLIP as for Encode Bindings (LoRAs and clip skip too)."
        )
    tokens, places = [], []
    for phrase in phrases:
        found = [(encoder, _places(encoder, phrase)) for encoder in encoders]
        words = clip.tokenize(own.text[slice(*phrase)])
        tokens.append(words | {encoder.key: [_chunk(encoder, at)] for encoder, at in found})
        places.append([_copied(encoder, at) for encoder, at in found])
    if encoders[0].key not in CLIPS:
        return Alone([encode_tokens(clip, each)[number] for each in tokens], places)
    # Each phrase is one chunk, so all are encoded in one batch.
    chunks: dict[str, Chunks] = {key: [each[key][0] for each in tokens] for key in tokens[0]}
    texts = encode_tokens(clip, chunks)[number][0].chunk(len(phrases), 1)
    return Alone([[text, {}] for text in texts], places)


def _places(encoder: Encoded, phrase: Span) -> list[int]:
    """A phrase's positions: its words, and the punctuation and embeddings between them."""
    words = encoder.starts(phrase)
    between = range(min(words, default=0), max(words, default=-1) + 1)
    return [at for at in between if at in encoder.entries][: encoder.tokenizer.max_length - 2]


def _copied(encoder: Encoded, at: list[int]) -> tuple[slice, slice, list[int]]:
    first, copies = int(encoder.key in CLIPS), encoder.copies  # CLIP has a start token
    rows = slice(copies * first, copies * (first + len(at)))
    return encoder.channels, rows, [start + copy for start in at for copy in range(copies)]


def _chunk(encoder: Encoded, positions: list[int]) -> list[Entry]:
    """Some of the prompt's tokens, with their weights, as a prompt of their own."""
    tokenizer = encoder.tokenizer
    chunk = [*(encoder.entries[at] for at in positions), (tokenizer.end_token, 1.0)]
    if encoder.key not in CLIPS:
        return chunk
    padding = [(tokenizer.pad_token, 1.0)] * (tokenizer.max_length - len(chunk) - 1)
    return [(tokenizer.start_token, 1.0), *chunk, *padding]
