"""Marked prompts, from which the subject network learns.

    <1L on the left a *woman in red> greets <2 two grey *cats> in a garden

`<N ...>` is about subject N alone, and L, R, T, B or C after N is a place that is said there.
`*` stands before each word that names a subject, and on both sides of a Chinese name. The rest
are scene words. A pilcrow is a line end, and single guillemets are real angle brackets.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from ...binding.extract.pasted import plain
from ...binding.spec.model import Place

MARK = re.compile(r"<(\d)([LRTBC]?) ([^<>]*)>")
_PLACES: dict[str, Place] = {"L": "left", "R": "right", "T": "top", "B": "bottom", "C": "center"}
_NAME = re.compile(r"\*([\u3400-\u9fff]+|1girl)\*|(?<!\*)\*(\w+)")
_SIGNS = str.maketrans("\u00b6\u2039\u203a\u00ab\u00bb\u00a6", "\n<>{}|")


@dataclass(frozen=True)
class Label:
    owner: int = 0  # 0 for the scene
    place: Place | None = None
    is_name: bool = False


def parse(marked: str) -> tuple[str, list[Label]]:
    """The prompt, and a label for each of its characters."""
    runs = []
    parts = MARK.split(marked)
    parts[::4] = [scene.replace(" *", " ") for scene in parts[::4]]
    for before, owner, place, text in zip(*(parts[i::4] for i in range(4)), strict=False):
        runs.append((before, Label()))
        for at, run in enumerate(_NAME.split(text)):
            runs.append((run or "", Label(int(owner), _PLACES.get(place), at % 3 > 0)))
    runs = [(plain(run.translate(_SIGNS)), label) for run, label in (*runs, (parts[-1], Label()))]
    return "".join(run for run, _ in runs), [label for run, label in runs for _ in run]


def read(file: Path) -> list[str]:
    lines = file.read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("# ")]
