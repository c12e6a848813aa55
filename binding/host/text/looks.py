"""The words by which a subject is found in a picture."""

from collections import Counter
from collections.abc import Sequence

from ...guidance.cast import Look
from ...spec import Spec, Subject, find_words
from ...spec.words import fold
from .tokens import Encoded


def locate_looks(
    encoders: list[Encoded], spec: Spec, subjects: Sequence[Subject]
) -> tuple[Look, ...]:
    """Nouns, parts and attributes. Attention to the words between them finds nothing."""
    named = {*spec.entities, *(attribute for _, attribute in spec.attributes)}
    named |= {span for subject in subjects for span in (subject.noun, *subject.parts)}
    characters = {at for span in named for at in range(*span)}
    found = [
        (number, fold(spec.text(word)), word)
        for word in find_words(spec.prompt)
        if word.start in characters
        for number, subject in enumerate(subjects)
        if subject.owns(word)
    ]
    owners = Counter(key for _, key in {(number, key) for number, key, _ in found})
    return tuple(
        Look(number, tuple(sorted(positions)), owners[key] == 1)
        for number, key, word in found
        if (positions := {at for encoder in encoders for at in encoder.within(word)})
    )
