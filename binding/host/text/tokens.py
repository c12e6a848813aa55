"""From a spec's character spans to positions in the conditioning."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor

from ...errors import BindingError
from ...spec import Span
from ...spec.breaks import BREAK
from ...spec.words import MARKUP
from ..types import Clip
from .alignment import Pieces, Spelling, align, align_in_template, byte_text, sentencepiece_text

# The host's tokenizer keys. CLIP's name the attribute that holds each tokenizer and encoder.
CLIPS = {"l": "clip_l", "g": "clip_g", "h": "clip_h"}
T5S = ("t5xxl", "pile_t5xl")
_GEMMAS = ("gemma2_2b", "gemma3_4b")
_LLMS = (
    *("qwen3_4b", "qwen3_8b", "qwen3vl_4b", "qwen3vl_8b", "qwen25_3b", "qwen25_7b"),
    *("qwen35_9b", "mistral3_24b", "gpt_oss", *_GEMMAS),
)
# Text beside the tensor, in a conditioning's dict: Anima's and HiDream's.
T5_IDS, LLAMA = "t5xxl_ids", "conditioning_llama3"
_END_OF_TURN = 151645  # Qwen's

Entry = tuple[Any, ...]  # token or embedding vector, weight, and from most tokenizers a word id
Chunks = list[list[Entry]]


@dataclass(frozen=True)
class Encoded:
    """Where one text encoder put a prompt."""

    key: str
    tokenizer: Any
    channels: slice
    entries: dict[int, Entry]  # by position; start, end and padding tokens are left out
    positions: dict[int, list[int]]  # by character of the prompt
    copies: int = 1  # positions per token. NegPip makes two: a key, then a value.

    def starts(self, span: Span) -> set[int]:
        return {position for at in range(*span) for position in self.positions.get(at, ())}

    def within(self, span: Span) -> set[int]:
        return {start + copy for start in self.starts(span) for copy in range(self.copies)}


class _Part(NamedTuple):
    """An encoder's part of what the model attends to."""

    key: str
    first: int  # its first token's position, below 0 if the encoder cuts its template's head
    end: int


def tokenize(clip: Clip, prompt: str, is_chunked: bool = False) -> tuple[str, dict[str, Chunks]]:
    """The text that the tokens spell, as long as the prompt, and the tokens.

    With `is_chunked`, a model that reads CLIP's chunks gets a new one for each BREAK.
    """
    tokens = clip.tokenize(prompt, return_word_ids=True)
    if not is_chunked or not tokens.keys() <= CLIPS.keys():
        return prompt, tokens
    blocks = filter(str.strip, BREAK.split(prompt))
    each = [clip.tokenize(block, return_word_ids=True) for block in blocks]
    joined = {key: [chunk for found in each for chunk in found[key]] for key in tokens}
    return BREAK.sub(lambda match: " " * len(match[0]), prompt), joined


def without_tags(prompt: str) -> str:
    """With spaces in place of other packs' tags, such as <lora:name:1>."""
    return re.sub(MARKUP, lambda m: " " * len(m[0]) if m[0][0] == "<" else m[0], prompt)


def locate_prompt(clip: Clip, prompt: str, tokens: dict[str, Chunks], length: int) -> list[Encoded]:
    """The prompt in each encoder that has a part in a conditioning of `length` tokens."""
    for copies in (1,) if tokens.keys() & _LLMS else (1, 2):  # NegPip doubles CLIP and T5
        if parts := _layout(clip, tokens, length // copies):
            return [_locate(clip, prompt, tokens, part, copies) for part in parts]
    raise BindingError(
        f"Semantic Binding does not support the text encoder {type(clip.cond_stage_model).__name__}"
        ". Use CLIP Text Encode with this model, or load one of those in the pack's docs/models.md."
    )


def _locate(
    clip: Clip, prompt: str, tokens: dict[str, Chunks], part: _Part, copies: int
) -> Encoded:
    key, first, end = part
    tokenizer = getattr(clip.tokenizer, CLIPS.get(key, key), None)
    tokenizer = tokenizer or getattr(clip.tokenizer, clip.tokenizer.clip)
    spell: Callable[[Pieces], Spelling] = sentencepiece_text if key in T5S + _GEMMAS else byte_text

    def entries_of(chunks: Chunks) -> dict[int, Entry]:
        return {at: e for at, e in _entries(clip, key, chunks, first) if at < end}

    def spelling(entries: Mapping[int, Entry]) -> Spelling:
        ids = [(at, e[0]) for at, e in entries.items() if not isinstance(e[0], Tensor)]
        return spell([(at, tokenizer.inv_vocab[token]) for at, token in ids])

    entries = entries_of(tokens[key])
    if key in CLIPS or key in T5S:
        pairs = align(prompt, spelling(entries))
    else:  # the head of its template is what any two prompts start with
        a, b = (spelling(entries_of(tokenize(clip, text)[1][key])) for text in "ab")
        head = "".join(
            c for (c, _), _ in takewhile(lambda x: x[0] == x[1], zip(a, b, strict=False))
        )
        pairs = align_in_template(prompt, spelling(entries), head)
    positions = defaultdict(list)
    for character, position in pairs:
        if position >= 0:
            positions[character].append(copies * position)
    kept = {copies * at: entry for at, entry in entries.items() if at >= 0}
    return Encoded(key, tokenizer, _channels(clip, key), kept, positions, copies)


def _layout(clip: Clip, tokens: dict[str, Chunks], length: int) -> list[_Part]:
    """Empty if no rule gives a conditioning of this length."""
    loaded = [key for key in tokens if _encoder(clip, key) is not None]
    sizes = {key: sum(map(len, tokens[key])) for key in loaded}
    if loaded == ["qwen3_06b"] and "t5xxl" in tokens:  # Anima's model has a place per T5 token
        return [_Part("t5xxl", 0, len(tokens["t5xxl"][0]))]
    if "llama" in tokens and "t5xxl" in tokens:  # HiDream: T5, then two of Llama's layers
        size = sizes.get("llama", 0)
        llamas = [_Part("llama", at, at + size) for at in (length, length + size) if size]
        return [_Part("t5xxl", 0, length)] * ("t5xxl" in sizes) + llamas
    main = [key for key in loaded if key not in CLIPS]  # beside it, CLIP may give only a summary
    if len(main) == 1 and main[0] in _LLMS:
        size = sizes[main[0]]
        if type(clip.tokenizer).__name__ == "LongCatImageTokenizer":  # it cuts the tail too
            size -= [entry[0] for entry in tokens[main[0]][0]][::-1].index(_END_OF_TURN) + 1
        return [_Part(main[0], length - size, length)] if size >= length else []
    if len(main) > 1 or not set(main) <= set(T5S):
        return []
    t5 = sum(sizes[key] for key in main)
    if t5 == length:
        return [_Part(main[0], 0, length)]
    # CLIP encoders share positions, cut to the shortest. T5 follows them.
    shared = min((sizes[key] for key in loaded if key in CLIPS), default=0)
    parts = [
        _Part(key, 0, shared) if key in CLIPS else _Part(key, shared, length) for key in loaded
    ]
    return parts if shared + t5 == length else []


def _encoder(clip: Clip, key: str) -> Any:
    return getattr(clip.cond_stage_model, CLIPS.get(key, key), None)


def _width(clip: Clip, key: str) -> int:
    encoder = _encoder(clip, key)
    return 0 if encoder is None else encoder.transformer.get_input_embeddings().embedding_dim


def _channels(clip: Clip, key: str) -> slice:
    """SDXL and SD3 join CLIP L and then G."""
    if key not in ("l", "g") or not (first := _width(clip, "l")):
        return slice(None)
    return slice(first) if key == "l" else slice(first, first + _width(clip, "g"))


def _entries(clip: Clip, key: str, chunks: Chunks, start: int) -> Iterator[tuple[int, Entry]]:
    def is_kept(token: Any) -> bool:
        """The encoder drops an embedding made for another encoder, and what follows moves up."""
        return not isinstance(token, Tensor) or token.shape[-1] == _width(clip, key)

    for chunk in chunks:
        kept = enumerate((entry for entry in chunk if is_kept(entry[0])), start)
        yield from ((at, entry) for at, entry in kept if entry[2:] != (0,))
        start += len(chunk)
