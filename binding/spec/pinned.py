"""Edits as a list of lines, of which the editor's are pinned to the prompt that they fit."""

from collections import defaultdict
from itertools import product
from typing import NamedTuple

from .anchors import one_line
from .edits import outcome
from .grammar import Kind, Label, Statement, numbered
from .locating import Locator, Places
from .model import Span
from .text import spell_line


class Line(NamedTuple):
    text: str
    prompt: str | None = None  # None for a typed line
    # For a pinned line that fits the present prompt:
    kind: Kind | Label | None = None
    spans: tuple[Span, ...] = ()


def read_lines(locator: Locator, edits: str) -> list[Line]:
    """The lines that fit are pinned anew, to the present prompt. Those that do not come first."""
    result, now = outcome(locator, edits), one_line(locator.reading.prompt)
    skipped = {statement.line for statement in result.skipped}
    applied: dict[int, list[tuple[Statement, Places]]] = defaultdict(list)
    for statement, places in result.applied:
        applied[statement.line].append((statement, places))
    stale, lines = list[Line](), list[Line]()
    for number, raw, prompt in numbered(edits):
        if prompt and number in skipped:
            stale.append(Line(raw.strip(), prompt))
        elif not prompt or number not in applied:
            lines.append(Line(raw.strip() if prompt else raw))
        else:
            for s, places in applied[number]:
                for spans in product(*places):
                    text = spell_line(locator.index, s.kind, spans, s.value, s.remove)
                    lines.append(Line(text, now, s.kind, spans))
    return stale + lines


def write_lines(lines: list[Line]) -> str:
    written, above = [], None
    for line in lines:
        if line.prompt and line.prompt != above:
            written.append(f"[for] {line.prompt}")
        written.append(f"  {line.text}" if line.prompt else line.text)
        above = line.prompt
    return "\n".join(written)
