"""Giving some words of an encoded prompt the values of another CLIP, such as one with a LoRA."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ...errors import BindingError
from ..types import Clip, Conditioning
from .conditioning import KEY, Bindings, encode_tokens, find_encoding
from .recognition import TOLERANCE
from .tokens import T5_IDS, tokenize


def spliced(
    conditioning: Conditioning,
    own: Sequence[Bindings],
    clip: Clip,
    everywhere: Clip,
    in_words: Sequence[tuple[Clip, Sequence[int]]],
) -> tuple[Conditioning, Conditioning]:
    """The stretches that `clip` made for `own`, as `everywhere` encodes them, and at some
    positions as other CLIPs do. Also that encoding alone, followed by each of the others'."""
    clips = dict.fromkeys([clip, everywhere, *(other for other, _ in in_words)])
    if len(clips) == 1:
        return conditioning, []
    if not all(bindings.is_exact for bindings in own):
        raise BindingError(
            "A subject's LoRA changes the text encoder, which cannot be added to another node's "
            "encoding of this prompt. Disconnect `conditioning` from Bind Prompt."
        )
    _, tokens = tokenize(clip, own[0].text, own[0].is_chunked)
    encoded = {c: encode_tokens(c, tokens) for c in clips}
    before, after = encoded[clip], [[t.clone(), extra] for t, extra in encoded[everywhere]]
    for other, positions in in_words:
        for (tensor, extra), (theirs, _) in zip(after, encoded[other], strict=True):
            # Anima's positions are those of another text, and HiDream's go on past the tensor.
            at = [at for at in positions if at < tensor.shape[1] and T5_IDS not in extra]
            tensor[:, at] = theirs[:, at]
    out = []
    for tensor, extra in conditioning:
        tensor, marked = tensor.clone(), list(extra.get(KEY, ()))
        for index, bindings in enumerate(marked):
            for (old, was), (new, now) in zip(before, after, strict=True):
                if bindings in own and find_encoding(old, bindings.encoded):
                    marked[index] = replace(bindings, encoded=bindings.stretch(tensor).copy_(new))
                    extra = extra | {k: now[k] for k in was if _is_same(was[k], extra.get(k))}
                    break
        out.append([tensor, extra | {KEY: tuple(marked)} if marked else extra])
    return out, [after[0], *(encoded[other][0] for other, _ in in_words)]


def _is_same(own: object, other: object) -> bool:
    """For what stands beside the tensor, such as the pooled output. Other nodes may replace it."""
    if not (isinstance(own, Tensor) and isinstance(other, Tensor) and own.shape == other.shape):
        return False
    return own.float().allclose(other.float(), TOLERANCE, TOLERANCE)
