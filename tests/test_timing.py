"""The speed benchmark builds its own conditionings. Nothing is timed here."""

import torch
from semantic_binding.lab import random_models
from semantic_binding.lab.bench import regions, timing
from tiny import TINY


def test_every_contender_runs(monkeypatch):
    with torch.inference_mode():
        model = random_models.build("SD15", TINY["SD15"][1] | {"context_dim": 768})
    ours = timing.Contenders(model, timing.Case(side=64))
    ours.guided(candidates=2)
    ours.uncut()
    ours.unfused()
    for mode in ("values", "conjunction"):
        ours.structure(mode)
    others = {"unfused_step", "values", "conjunction"}
    assert ours.times.keys() == {"step", "update", "candidate", "uncut", *others}
    monkeypatch.setattr(regions, "load", lambda *_: model)
    monkeypatch.setitem(regions.CASES, "SD1.5", (64, 1.0))
    assert "best_vs_plain" in regions.preset_costs(torch.float32, 1, 2, ["best"])
