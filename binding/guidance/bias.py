"""Adding to the logits between positions and words, without a matrix of all tokens.

Shapes: B batch, H heads, I image positions, T text tokens, N all tokens, D head width,
S groups of words.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .maps import Layout

_ALIGNED = 8  # fused kernels want heads, and the rows of a mask, to be a multiple of this

# From q, k, v and a mask: the output, and the log (B, H, N) of each query's sum of exp(logits).
WithTotals = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Bias:
    """Adds gains[s, i] to the logits between position i and each word of group s."""

    gains: Tensor  # (B, S, I)
    words: Tensor  # (B, S, T), 0 or 1
    _masks: dict[Hashable, Tensor] = field(default_factory=dict, init=False)  # for the next site

    def plus(self, other: "Bias") -> "Bias":
        return Bias(
            torch.cat([self.gains, other.gains], 1), torch.cat([self.words, other.words], 1)
        )

    def dense(self) -> Tensor:
        """(B, 1, I, T)."""
        return (self.gains.mT @ self.words)[:, None]

    def mask(
        self,
        dtype: torch.dtype,
        size: tuple[int, int] | None = None,
        at: tuple[int, int] = (0, 0),
        from_text: bool = False,
    ) -> Tensor:
        """`dense`, or its transpose, placed in a mask (B, 1, *size) as the kernels want it."""
        if (key := (dtype, size, at, from_text)) not in self._masks:
            dense = self.dense().mT if from_text else self.dense()
            rows, columns = size or dense.shape[2:]
            mask = dense.new_zeros(len(dense), 1, rows, _aligned(columns), dtype=dtype)
            mask[:, :, at[0] : at[0] + dense.shape[2], at[1] : at[1] + dense.shape[3]] = dense
            self._masks[key] = mask[..., :columns]
        return self._masks[key]


def text_part(mask: Tensor | None, layout: Layout, bias: Bias | None) -> Tensor | None:
    """What is added to the logits from the image to the text."""
    if mask is not None:
        mask = (mask if mask.shape[2] == 1 else mask[:, :, layout.image])[..., layout.text]
    if bias is None:
        return mask
    return bias.dense() if mask is None else bias.dense() + mask


def in_parts(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, bias: Bias, attend: WithTotals
) -> Tensor:
    """A biased joint attention (B, H, N, D), in no more operations than a plain one.

    The tokens are cut in two between the text and the image. The image's attention to itself is
    nearly all of the work, and has no bias, so it keeps the fastest kernel. Its attention to the
    text is computed apart, and the two are mixed by their totals.
    """
    assert isinstance(layout.text, slice)
    count, text, image = q.shape[2], layout.text, layout.image
    is_first = text.start < image.start
    cut = text.stop if is_first else text.start
    near, far = (slice(0, cut), slice(cut, None))[:: 1 if is_first else -1]
    (q_near, q_far), (k_near, k_far), (v_near, v_far) = (
        (x[:, :, near], x[:, :, far]) for x in (q, k, v)
    )
    few, many, words_at = q_near.shape[2], q_far.shape[2], text.start - near.start
    # References that a cache holds are further keys, with no queries.
    there = bias.mask(q.dtype, (many, k_near.shape[2]), (image.start - far.start, words_at))
    back = bias.mask(q.dtype, (few, k.shape[2]), (words_at, image.start), from_text=True)
    seen, seen_total = attend(q_far, k_far, v_far, None)
    read, read_total = attend(q_far, k_near, v_near, there)
    share = (read_total - seen_total).sigmoid_()[..., None].to(q.dtype)
    out = q.new_empty(len(q), count, q.shape[1], q.shape[3]).transpose(1, 2)
    torch.lerp(seen, read, share, out=out[:, :, far])
    out[:, :, near] = attend(q_near, k, v, back)[0]
    return out


def widened(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, bias: Bias | None
) -> tuple[Tensor, Tensor, Tensor]:
    """A joint attention's inputs (B, H, N, D) with further channels, for any kernel and autograd.

    Those of q and k multiply to the bias, from image to text and back, at the scale of D.
    The first of v marks the text, so its output is the share of attention that the text gets.
    """
    groups = 0 if bias is None else bias.gains.shape[1]
    count = _aligned(2 * groups or 1)
    more_q, more_k, more_v = (q.new_zeros(len(q), 1, x.shape[2], count) for x in (q, k, v))
    more_v[:, :, layout.text, 0] = 1
    if bias is not None:
        # Each side takes the root of the scale, which keeps both within fp16's precise range.
        gains, words = (x.mT[:, None] * q.shape[-1] ** 0.25 for x in (bias.gains, bias.words))
        there, back, words = slice(groups), slice(groups, 2 * groups), words.to(q.dtype)
        more_q[:, :, layout.image, there], more_k[:, :, layout.text, there] = gains, words
        if not layout.is_causal:
            more_k[:, :, layout.image, back], more_q[:, :, layout.text, back] = gains, words

    def with_more(x: Tensor, more: Tensor) -> Tensor:
        return torch.cat([x, more.expand(-1, x.shape[1], -1, -1)], -1)

    return with_more(q, more_q), with_more(k, more_k), with_more(v, more_v)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNED
