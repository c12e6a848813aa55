"""The facts of Inspect Bindings, in words."""

from collections.abc import Iterator

from ...binding.guidance.scores import Reading
from ...binding.host.sampling.method import Fact
from ...binding.methods.inspection import NotShown

TITLES: dict[type, str] = {}
CAVEAT = "A map shows where the model looks for a word, even if the picture has no such thing."


def verdict(reading: Reading) -> str:
    """What a tile's score says."""
    if reading.score is None:
        return ""
    return ", ".join(filter(None, [f"score {reading.score:.2f}", reading.remark]))


def scores_text(rows: list[list[Reading]]) -> str:
    if not any(rows):
        return "There is nothing to bind."
    found = [CAVEAT]
    for number, row in enumerate(rows, 1):
        found.append(f"Image {number}")
        for reading in row:
            score = "" if reading.score is None else f"{reading.score:.2f}"
            found.append(
                f"{score:>6}  {reading.label}{f' ({reading.remark})' * bool(reading.remark)}"
            )
    return "\n".join(found)


def lines(fact: Fact) -> Iterator[str]:
    match fact:
        case NotShown(entities):
            yield f"Not shown: {', '.join(entities)}."
