"""Where the words that a line of edits names stand in the prompt."""

from functools import cached_property

from .anchors import Carrier, Layout
from .grammar import Reference, Statement
from .model import Span, Spec
from .subjects import SkippedError
from .text import reference
from .words import WordIndex

_SHOWN = 12

Places = list[list[Span]]  # per reference, its occurrences: one, unless the line removes


class Locator:
    def __init__(self, reading: Spec) -> None:
        self.reading, self.index = reading, WordIndex(reading.prompt)
        self._carriers: dict[str, Carrier] = {}

    def locate(self, spec: Spec, statement: Statement) -> Places:
        """`spec` is the reading after the lines so far."""
        if statement.written_for:
            return [*(self._carried(statement, at) for at in range(len(statement.references)))]
        places = []
        for wanted in statement.references:
            if not (found := _find(self.index, wanted, statement.remove)):
                known = ", ".join(map(spec.text, sorted(spec.entities)[:_SHOWN])) or "none"
                raise SkippedError(
                    f"{wanted.source} is not in the prompt. Its entities are: {known}."
                )
            places.append([self.index.span(*bounds) for bounds in found])
        return places

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.reading.prompt, self.reading)

    def _carrier(self, statement: Statement) -> Carrier:
        earlier = statement.written_for or ""
        if earlier not in self._carriers:
            self._carriers[earlier] = Carrier(earlier, self.reading, self._layout)
        return self._carriers[earlier]

    def _carried(self, statement: Statement, at: int) -> list[Span]:
        carrier, wanted = self._carrier(statement), statement.references[at]
        is_link = statement.kind in ("relation", "direction")
        as_noun = statement.kind != "phrase" and (at == 0 or (is_link and at == 2))
        found = _find(carrier.old.index, wanted, statement.remove)
        if not found:
            raise SkippedError(f"{wanted.source} is not in the `[for]` line above it.")
        spans = [span for bounds in found if (span := carrier.carry(*bounds, as_noun))]
        if len(spans) < len(found):
            words = carrier.old.index.prompt[slice(*carrier.old.index.span(*found[0]))]
            is_there = any(True for _ in self.index.find(wanted.words))
            what = "does not stand as it did" if is_there else "is no longer in the prompt"
            raise SkippedError(f'"{words}" {what}.')
        return spans


def _find(index: WordIndex, wanted: Reference, takes_all: bool) -> list[tuple[int, int]]:
    found = wanted.occurrences(index)
    if len(found) > 1 and not takes_all:
        choices = " or ".join(reference(index, index.span(*bounds)) for bounds in found[:2])
        raise SkippedError(
            f"{wanted.source} is in the prompt {len(found)} times. Pick one, as in {choices}."
        )
    return found
