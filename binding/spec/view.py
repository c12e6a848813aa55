"""A spec as the editor draws it. Places are ranges of words, so the page does no parsing."""

from typing import Any

from .anchors import clause_starts
from .model import Span, Spec
from .words import WordIndex


def to_view(spec: Spec) -> dict[str, Any]:
    index = WordIndex(spec.prompt)
    number = {entity: i for i, entity in enumerate(sorted(spec.entities))}
    owners = {at: i for i, s in enumerate(spec.subjects) for at in index.numbers(s.words)}

    def part(span: Span, **more: Any) -> dict[str, Any]:
        return {"text": spec.text(span), "place": index.bounds(span), **more}

    return {
        "words": [spec.text(word) for word in index.spans],
        "gaps": [index.gap(at) for at in range(len(index.spans) + 1)],
        "starts": clause_starts(index),
        "owners": [owners.get(at) for at in range(len(index.spans))],  # None for scene words
        "subjects": [part(s.noun, side=s.place, box=s.box) for s in spec.subjects],
        "entities": [part(entity) for entity in number],
        "attributes": [part(a, owner=number[e]) for e, a in sorted(spec.attributes)],
        "relations": [
            part(r, subject=number[s], object=number[o]) for s, r, o in sorted(spec.relations)
        ],
        "phrases": [part(phrase) for phrase in sorted(spec.phrases)],
        "notes": list(spec.notes),
    }
