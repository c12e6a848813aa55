"""StructureDiffusion's sequences, as changes to the full prompt's.

Shapes: k phrases, T tokens, C channels.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..spec import Span, Spec
from ..spec.words import WordIndex

MODES = ("auto", "values", "conjunction")
_MOST_CONJUNCTS = 8  # each phrase costs one more attention in every layer


@dataclass(frozen=True, eq=False)
class Structure:
    values: Tensor  # (T, C), added to the value sequence
    keys: Tensor  # (k, T, C), each added to a further key sequence. k is 0 in `values` mode.
    weight: float = 0.0  # of each further key sequence's output


def values_structure(changes: Tensor, strength: float) -> Structure:
    """Eq. 3 and 4. Attention is linear in its values, so the k + 1 sequences are averaged here."""
    return Structure(strength * changes.sum(0) / (len(changes) + 1), changes[:0])


def conjunction_structure(changes: Tensor, written: Tensor, strength: float) -> Structure:
    """Eq. 5 and 6. `written` (k, T, C) marks each phrase; an inner one overwrites an outer one."""
    values = torch.zeros_like(changes[0])
    for phrase in written.sum((1, 2)).argsort(descending=True, stable=True):
        values = torch.where(written[phrase], changes[phrase], values)
    return Structure(strength * values, changes, strength / (len(changes) + 1))


def is_conjunction(spec: Spec) -> bool:
    """Whether an "and" stands between entities, with no attribute or relation reaching over it."""
    if not spec.entities or len(spec.phrases) > _MOST_CONJUNCTS:
        return False
    index = WordIndex(spec.prompt)
    bindings = (*((e,) for e in spec.entities), *spec.attributes, *spec.relations)
    extents = [Span(min(parts).start, max(parts).end) for parts in bindings]
    return any(
        min(spec.entities) < word < max(spec.entities) and not any(map(word.overlaps, extents))
        for word in (index.spans[at] for at in index.find(["and"]))
    )
