"""How a prompt was read, in words."""

from ...binding.spec import Spec


def reading_text(spec: Spec) -> str:
    """Each subject's words, and the reader's notes."""
    lines = []
    for number, subject in enumerate(spec.subjects, 1):
        where = "box" if subject.box else subject.place
        words = " \u2026 ".join(" ".join(spec.text(span).split()) for span in sorted(subject.words))
        lines.append(
            f"{number}. {spec.text(subject.noun)}{f' ({where})' if where else ''}: {words}"
        )
    return "\n".join([*spec.notes, *lines])
