"""Choosing a subject by its number, or by some of its words."""

from collections.abc import Sequence

from ..errors import BindingError
from .model import Spec, Subject, check_length
from .words import word_keys

_SHOWN = 40  # characters of a subject's words


def choose_subject(listed: Sequence[tuple[Spec, Subject]], wanted: str) -> int:
    """Its index. A noun wins over words in a row, and those win over words in any order."""
    check_length(wanted, "name of the subject", 1000)
    keys = word_keys(wanted)
    described = [", ".join(map(spec.text, sorted(subject.words))) for spec, subject in listed]
    words = [word_keys(text) for text in described]
    tests = (
        lambda at: keys == [str(at + 1)],
        lambda at: keys == word_keys(listed[at][0].text(listed[at][1].noun)),
        lambda at: f" {' '.join(keys)} " in f" {' '.join(words[at])} ",
        # As the node lists them: "2. woman".
        lambda at: {*keys} - {str(at + 1)} <= {*words[at]},
    )
    found = next(filter(None, ([*filter(test, range(len(listed)))] for test in tests)), [])
    if len(found) == 1:
        return found[0]
    name = " ".join(wanted.split())[:_SHOWN]
    if not listed:
        raise BindingError(
            f'"{name}" is not a subject: the prompt has none. Describe one in Bind Prompt, or add '
            "it in `edits`, as in [subject] woman: red dress."
        )
    problem = f'"{name}" fits {len(found)} subjects' if found else f'"{name}" is not a subject'
    subjects = "".join(
        f"\n{at + 1}. {spec.text(subject.noun)} ({text[:_SHOWN]}{'...' * (len(text) > _SHOWN)})"
        for at, ((spec, subject), text) in enumerate(zip(listed, described, strict=True))
    )
    raise BindingError(
        f"{problem if keys else 'No subject is named'}. Give the number of one of these, or words "
        f"that only it has:{subjects}"
    )
