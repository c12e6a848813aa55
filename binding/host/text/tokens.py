"""From a spec's character spans to positions in the conditioning."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...errors import BindingError
from ...spec import Span
from ..types import Clip
from .alignment import align, align_in_template, byte_text, t5_text

# The host's tokenizer keys. CLIP's name the attribute that holds each tokenizer and encoder.
_CLIPS = {"l": "clip_l", "g": "clip_g", "h": "clip_h"}
_T5 = "t5xxl"
_LLMS = ("qwen3_4b", "qwen3_8b", "qwen3vl_4b", "qwen25_7b", "mistral3_24b")
BREAK = re.compile(r"(?<![^\W_])BREAK(?![^\W_])")

Entry = tuple[Any, float, int]  # token or embedding vector, weight, word id
Chunks = list[list[Entry]]


@dataclass(frozen=True)
class Encoded:
    """Where one text encoder put a prompt."""

    key: str
    tokenizer: Any
    width: int
    entries: dict[int, Entry]  # by position; start, end and padding tokens are left out
    positions: dict[int, list[int]]  # by character of the prompt

    def within(self, span: Span) -> set[int]:
        return {position for at in range(*span) for position in self.positions.get(at, ())}


def tokenize(clip: Clip, prompt: str, is_chunked: bool = False) -> tuple[str, dict[str, Chunks]]:
    """The text that the tokens spell, as long as the prompt, and the tokens.

    With `is_chunked`, a model that reads CLIP's chunks gets a new one for each BREAK.
    """
    tokens = clip.tokenize(prompt, return_word_ids=True)
    if not is_chunked or not tokens.keys() <= _CLIPS.keys():
        return prompt, tokens
    blocks = filter(str.strip, BREAK.split(prompt))
    each = [clip.tokenize(block, return_word_ids=True) for block in blocks]
    joined = {key: [chunk for found in each for chunk in found[key]] for key in tokens}
    return BREAK.sub(lambda match: " " * len(match[0]), prompt), joined


def locate_prompt(clip: Clip, prompt: str, tokens: dict[str, Chunks], length: int) -> list[Encoded]:
    """The prompt in each encoder that has a part in a conditioning of `length` tokens."""
    found = []
    for key, (offset, end) in _layout(clip.cond_stage_model, tokens, length).items():
        name = _CLIPS.get(key, key)
        tokenizer = getattr(clip.tokenizer, getattr(clip.tokenizer, "clip", name))
        table = getattr(clip.cond_stage_model, name).transformer.get_input_embeddings()
        entries = _entries(tokens[key], table.embedding_dim, offset)
        pieces = [
            (at, tokenizer.inv_vocab[token])
            for at, (token, _, _) in entries.items()
            if not isinstance(token, Tensor)
        ]
        if key in _LLMS:
            pairs = align_in_template(prompt, byte_text(pieces), clip.tokenizer.llama_template)
        else:
            pairs = align(prompt, t5_text(pieces) if key == _T5 else byte_text(pieces))
        positions = defaultdict(list)
        for character, position in pairs:
            if 0 <= position < end:
                positions[character].append(position)
        found.append(Encoded(key, tokenizer, table.embedding_dim, entries, positions))
    return found


def _layout(encoders: Any, tokens: dict[str, Chunks], length: int) -> dict[str, tuple[int, int]]:
    """Per encoder, the position of its first token and the end of its part of the conditioning."""
    loaded = [key for key in tokens if getattr(encoders, _CLIPS.get(key, key), None) is not None]
    sizes = {key: sum(map(len, tokens[key])) for key in loaded}
    if len(loaded) == 1 and loaded[0] in _LLMS and sizes[loaded[0]] >= length:
        return {loaded[0]: (length - sizes[loaded[0]], length)}  # some cut their template's head
    if sizes.keys() <= {*_CLIPS, _T5}:
        if sizes.get(_T5) == length:  # Flux takes only the pooled output of its CLIP
            return {_T5: (0, length)}
        # CLIP encoders share positions, cut to the shortest. T5 follows them.
        shared = min((sizes[key] for key in loaded if key in _CLIPS), default=0)
        if shared + sizes.get(_T5, 0) == length:
            return {key: (shared, length) if key == _T5 else (0, shared) for key in loaded}
    raise BindingError(
        f"Encode Bindings does not support this text encoder ({type(encoders).__name__}). Connect "
        "that of SD1.5, SD2, SDXL, SD3, Flux.1, Flux.2, Chroma, Z-Image, Qwen-Image or Krea 2."
    )


def _entries(chunks: Chunks, width: int, start: int) -> dict[int, Entry]:
    found: dict[int, Entry] = {}
    for chunk in chunks:
        # The encoder drops an embedding made for another encoder, and what follows moves up.
        kept = [e for e in chunk if not isinstance(e[0], Tensor) or e[0].shape[-1] == width]
        found |= {at: entry for at, entry in enumerate(kept, start) if entry[2]}
        start += len(chunk)
    return found
