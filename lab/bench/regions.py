"""What Bind Prompt and the presets cost: whole runs beside plain ones, on random weights."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch

from ...binding.guidance.presets import PRESETS, Settings
from ...binding.host.sampling.method import Report, Request
from ...binding.methods.rbind import with_rbind
from ...binding.methods.rbind_facts import Guided
from .scenes import Scene, load
from .timing import paced_race, peak_bytes, race

Row = dict[str, Any]
LARGER: dict[str, Row] = {
    "subjects": {"subjects": 8, "words": 100},
    "words": {"words": 500},
    "both": {"subjects": 8, "words": 500},
    "batch": {"batch": 4},
    "side": {"side": 1536},
}


@dataclass(frozen=True)
class Bench:
    """What the command line has chosen."""

    models: list[str]
    dtype: torch.dtype | None
    rounds: int
    side: int  # the most of any picture
    steps: int | None = None  # in place of each scene's own

    def table(self, scenes: Iterable[Scene], measure: Callable[[Scene, Any], Row]) -> list[Row]:
        rows = []
        for name, own in groupby((s for s in scenes if s.model in self.models), lambda s: s.model):
            model = load(name, self.dtype)
            (small := Scene(name, 256, 1)).sample(model, small.bound)  # warms up
            for scene in own:
                scene = replace(
                    scene, side=min(scene.side, self.side), steps=self.steps or scene.steps
                )
                rows.append(asdict(scene) | measure(scene, model))
                print(rows[-1], file=sys.stderr)
            del model
        return rows


def usual_scene(name: str) -> Scene:
    return Scene(name, 512, 20, 7.5) if name == "SD1.5" else Scene(name)


def larger_scenes(name: str, cases: Iterable[str] = LARGER) -> list[Scene]:
    return [Scene(name, **LARGER[case]) for case in cases] if name != "SD1.5" else []


def with_presets(model: Any, names: Iterable[str]) -> tuple[dict[str, Any], dict[str, int]]:
    """A model for each, and how many updates its last run made. None is made once terms hold."""
    updates: dict[str, int] = {}

    def count(name: str, report: Report, request: Request) -> None:
        updates[name] = sum(len(guided.moves) for guided in report.find(Guided))

    models = {n: with_rbind(model, PRESETS[n], 1.0, Settings(), partial(count, n)) for n in names}
    return models, updates


def usual(bench: Bench) -> Row:
    def measure(scene: Scene, model: Any) -> Row:
        step = replace(scene, steps=1).contenders(model)
        plain, regions = (peak_bytes(run) + model.model_size() for run in step.values())
        return paced_race(model.model, scene.contenders(model), bench.rounds) | {
            "memory": regions / plain
        }

    rows = bench.table(map(usual_scene, bench.models), measure)
    return {
        "regions_vs_plain": {row["model"]: row["regions"] for row in rows},
        "regions_memory_vs_plain": {row["model"]: row["memory"] for row in rows},
        "regions": rows,
    }


def scaling(bench: Bench, cases: list[str]) -> list[Row]:
    scenes = (scene for name in bench.models for scene in larger_scenes(name, cases))
    return bench.table(
        scenes, lambda scene, model: paced_race(model.model, scene.contenders(model), bench.rounds)
    )


def presets(bench: Bench, names: list[str]) -> Row:
    def measure(scene: Scene, model: Any) -> Row:
        guided, updates = with_presets(model, names)
        runs = {name: partial(scene.sample, own, scene.bound) for name, own in guided.items()}
        runs["plain"] = partial(scene.sample, model, scene.positive)
        return race(runs, bench.rounds) | {"updates": updates}

    rows = bench.table(map(usual_scene, bench.models), measure)
    sd15 = [row for row in rows if row["model"] == "SD1.5"]
    return {f"{name}_vs_plain": row[name] for row in sd15 for name in names} | {"presets": rows}
