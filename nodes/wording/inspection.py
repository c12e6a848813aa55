"""The facts of Inspect Bindings, in words."""

from collections.abc import Iterator

from ...binding.host.sampling.method import Fact
from ...binding.methods.inspection import NotShown

TITLES: dict[type, str] = {}


def lines(fact: Fact) -> Iterator[str]:
    match fact:
        case NotShown(entities):
            yield f"Not shown: {', '.join(entities)}."
