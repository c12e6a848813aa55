"""The speed benchmark builds its own conditionings. No time is judged here."""

from pathlib import Path

import comfy.model_base
import pytest
import torch
from semantic_binding.lab.bench import operations, regions, rivals, scenes, timing, updates
from semantic_binding.lab.weightless import META, weightless
from test_packs import part_of
from tiny import TINY


@pytest.fixture(autouse=True)
def small(monkeypatch):
    changes = {
        "SD1.5": TINY["SD15"][1] | {"context_dim": 768},
        "SDXL": {"model_channels": 64, "channel_mult": [1, 1, 1]},
        "Flux.1": {"hidden_size": 128, "num_heads": 1, "depth_single_blocks": 1},
    }
    for name, change in changes.items():
        model = scenes.MODELS[name]
        monkeypatch.setitem(scenes.MODELS, name, model._replace(config=model.config | change))


def test_every_contender_for_a_step_runs():
    ours = updates.Contenders(scenes.load("SD1.5", torch.float32), updates.Case(side=64))
    ours.guided(candidates=2)
    ours.uncut()
    ours.unfused()
    for mode in ("values", "conjunction"):
        ours.structure(mode)
    others = {"unfused_step", "values", "conjunction"}
    assert ours.times.keys() == {"step", "update", "candidate", "uncut", *others}


def test_whole_runs_give_the_keys_that_programs_read():
    bench = regions.Bench(["SD1.5"], torch.float32, 1, side=64, steps=2)
    presets = regions.presets(bench, ["fast", "paper"])
    assert {"fast_vs_plain", "paper_vs_plain"} < presets.keys()
    assert presets["presets"][0]["updates"]["paper"] > 0
    assert regions.usual(bench)["regions_vs_plain"].keys() == {"SD1.5"}


@pytest.mark.parametrize("result", [1.0, torch.nan])
def test_a_contender_that_draws_nothing_of_its_own_is_not_timed(result):
    with pytest.raises(SystemExit, match="under rival"):
        timing.race({"plain": lambda: torch.ones(1), "rival": lambda: torch.tensor([result])}, 1)


def test_the_rivals_run(monkeypatch):
    if not hasattr(comfy.model_base, "MOSSImage"):
        pytest.skip("the rivals need a newer host")
    part_of("ComfyUI-ppm", "src")
    freefuse = part_of("FreeFuse", "freefuse_comfyui")
    monkeypatch.setattr(rivals, "SCENES", [scenes.Scene(name, 128) for name in ("SDXL", "Flux.1")])
    folder = Path(freefuse.__file__).parents[2]
    sdxl, flux = rivals.against_rivals(folder, regions.Bench(["SDXL", "Flux.1"], None, 1, 128))
    assert {"regions", "freefuse", "masked"} < flux.keys()
    assert sdxl.keys() - flux.keys() == {"couple"}


def test_operations_are_counted_through_linear_layers_and_the_backward(monkeypatch):
    monkeypatch.setattr(operations, "usual_scene", lambda name: scenes.Scene(name, 256, 4))
    (row,) = operations.operations(["SD1.5"])
    assert 1 < row["regions"] < row["fast"] <= row["balanced"]
    x, weight = torch.empty(2, 3, 5, device=META), torch.empty(7, 5, device=META)
    with torch.inference_mode(), weightless() as counter:
        torch.nn.functional.linear(x, weight)
    assert counter.operations == 2 * (2 * 3) * 5 * 7


def test_a_paced_ratio_is_free_of_the_processors_drift(monkeypatch):
    clock, layer = [0.0], torch.nn.Linear(4, 1)
    layer.forward = lambda seconds: clock.append(clock[-1] + seconds)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[-1])

    def run(inside, outside):
        layer.forward(inside)
        clock.append(clock[-1] + outside)
        return torch.tensor(outside)

    runs = {"plain": lambda: run(1, 1), "at half speed": lambda: run(2, 2.4)}
    found = timing.paced_race(layer, runs, 1)
    assert (found["at half speed"], found["at half speed_paced"]) == pytest.approx((2.2, 1.1))
