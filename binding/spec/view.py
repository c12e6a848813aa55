"""A spec as the editor draws it. Places are ranges of words, so the page does no parsing."""

from typing import Any

from .model import Span, Spec
from .words import WordIndex


def to_view(spec: Spec) -> dict[str, Any]:
    index = WordIndex(spec.prompt)
    number = {entity: i for i, entity in enumerate(sorted(spec.entities))}

    def part(span: Span, **more: int) -> dict[str, Any]:
        return {"text": spec.text(span), "place": index.bounds(span), **more}

    starts = [*(word.start for word in index.spans), len(spec.prompt)]
    ends = [0, *(word.end for word in index.spans)]
    return {
        "words": [spec.text(word) for word in index.spans],
        # The text before each word, and after the last.
        "gaps": [spec.prompt[end:start] for end, start in zip(ends, starts, strict=True)],
        "entities": [part(entity) for entity in number],
        "attributes": [part(a, owner=number[e]) for e, a in sorted(spec.attributes)],
        "relations": [
            part(r, subject=number[s], object=number[o]) for s, r, o in sorted(spec.relations)
        ],
        "phrases": [part(phrase) for phrase in sorted(spec.phrases)],
        "notes": list(spec.notes),
    }
