"""From a spec's character spans to positions in the conditioning."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..errors import BindingError
from ..guidance.targets import Targets, Word, Words
from ..spec import Span, Spec
from ..spec.words import WordIndex
from .alignment import align, clip_text, t5_text

# The host's tokenizer keys, and the attribute that holds each one's tokenizer and encoder.
_CLIPS = {"l": "clip_l", "g": "clip_g", "h": "clip_h"}
_T5 = "t5xxl"

Chunks = list[list[tuple[Any, float, int]]]  # token or embedding vector, weight, word id


def locate_targets(
    clip: Any, spec: Spec, tokens: dict[str, Chunks], length: int
) -> tuple[Targets, tuple[str, ...]]:
    """The spec in positions of a conditioning of `length` tokens, and notes for the report."""
    positions = _positions_by_character(clip, spec.prompt, tokens, length)
    index, notes = WordIndex(spec.prompt), list(spec.notes)

    def words(span: Span) -> Words:
        found = [
            Word(spec.text(word), tuple(sorted({p for c in range(*word) for p in positions[c]})))
            for word in index.spans[slice(*index.bounds(span))]
        ]
        kept = tuple(word for word in found if word.positions)
        if not kept:
            notes.append(f'Skipped "{spec.text(span)}": the text encoder has no token for it.')
        return kept

    entities = {span: found for span in sorted(spec.entities) if (found := words(span))}
    number = {span: i for i, span in enumerate(entities)}
    attributes: dict[int, Words] = {}
    for entity, span in sorted(spec.attributes):
        if entity in number and (found := words(span)):
            attributes[number[entity]] = attributes.get(number[entity], ()) + found
    relations = [
        (number[first], found, number[second])
        for first, span, second in sorted(spec.relations)
        if first in number and second in number and (found := words(span))
    ]
    targets = Targets(tuple(entities.values()), tuple(attributes.items()), tuple(relations))
    return targets, tuple(notes)


def _positions_by_character(
    clip: Any, prompt: str, tokens: dict[str, Chunks], length: int
) -> dict[int, set[int]]:
    """CLIP encoders share positions, cut to the shortest. T5 follows them."""
    encoders = clip.cond_stage_model
    loaded = {key: _CLIPS.get(key, key) for key in tokens}
    loaded = {
        key: name for key, name in loaded.items() if getattr(encoders, name, None) is not None
    }
    sizes = {key: sum(map(len, tokens[key])) for key in loaded}
    clip_length = min((sizes[key] for key in loaded if key in _CLIPS), default=0)
    if not loaded.keys() <= {*_CLIPS, _T5} or clip_length + sizes.get(_T5, 0) != length:
        raise BindingError(
            f"Encode Bindings does not support this text encoder ({type(encoders).__name__}). "
            "Connect the CLIP of an SD1.5, SD2, SDXL or SD3 model."
        )
    positions: dict[int, set[int]] = defaultdict(set)
    for key, name in loaded.items():
        offset, end, decode = (
            (0, clip_length, clip_text) if key in _CLIPS else (clip_length, length, t5_text)
        )
        width = getattr(encoders, name).transformer.get_input_embeddings().embedding_dim
        vocabulary = getattr(clip.tokenizer, name).inv_vocab
        pieces = [
            (offset + at, vocabulary[token]) for at, token in _text_tokens(tokens[key], width)
        ]
        for character, position in align(prompt, decode(pieces)):
            if position < end:
                positions[character].add(position)
    return positions


def _text_tokens(chunks: Chunks, width: int) -> Iterator[tuple[int, int]]:
    """The position and id of each token that stands for text of the prompt."""
    start = 0
    for chunk in chunks:
        # The encoder drops an embedding made for another encoder, and what follows moves up.
        kept = [e for e in chunk if not isinstance(e[0], Tensor) or e[0].shape[-1] == width]
        for at, (token, _, word_id) in enumerate(kept, start):
            if word_id and not isinstance(token, Tensor):
                yield at, token
        start += len(chunk)
