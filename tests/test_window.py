"""Which steps R-Bind guides, and how much each conditioning counts."""

import comfy.samplers
import nodes
import pytest
import torch
from hosted import applied, bound, distance, guided, inputs, stock
from semantic_binding.binding.extract import extract
from semantic_binding.binding.guidance.step import Step
from semantic_binding.binding.methods.regions import bind, offer
from tiny import tiny_clip

SMALL = {"size": (8, 8), "cfg": 1.0}
PAIR = "a red cat left of a blue dog"


@torch.inference_mode()
def in_parts(a, preset, *cuts):
    """Each part has an Apply R-Bind and a sampler node of its own."""
    latent = a["latent_image"]
    for start, end in zip((0, *cuts), (*cuts, 999), strict=True):
        shared = [a[key] for key in ("seed", "steps", "cfg", "sampler_name", "scheduler")]
        rest = (a["positive"], a["negative"], latent, start, end, "enable")
        noise = "disable" if start else "enable"
        (latent,) = nodes.KSamplerAdvanced().sample(
            applied(a["model"], preset), noise, *shared, *rest
        )
    return latent["samples"]


@torch.inference_mode()
def offered(family, prompt=PAIR):
    return offer(tiny_clip(family), extract(prompt))


@pytest.mark.parametrize("preset", ["paper", "balanced", "best"])
@pytest.mark.parametrize(("family", "scheduler"), [("SD15", "karras"), ("SD3", "simple")])
def test_a_split_run_equals_the_whole_one(family, scheduler, preset):
    a = inputs(family, scheduler=scheduler, steps=10, positive=offered(family), **SMALL)
    whole = in_parts(a, preset)
    effect = distance(whole, stock(a))
    for cuts in ((5,), (2, 7)):
        assert distance(in_parts(a, preset, *cuts), whole) < 0.01 * effect


@pytest.mark.parametrize("preset", ["paper", "balanced"])
@pytest.mark.parametrize("family", ["SD15", "SD3", "Flux2"])
def test_a_second_pass_is_left_alone_unless_a_window_is_set(family, preset):
    a = inputs(family, positive=offered(family), **SMALL)
    a |= {"latent_image": {"samples": stock(a)}, "denoise": 0.55}
    samples, report = guided(a, preset)
    assert torch.equal(samples, stock(a))
    assert report.startswith("Not guided: this run starts with too little noise")
    assert guided(a, preset, window=0.25)[1].startswith("Guided 1 of 4")
    assert guided(a | {"denoise": 0.9, "steps": 9}, preset)[1].startswith("Guided")


def test_a_part_of_a_schedule_of_no_stock_kind_goes_by_its_noise(shown):
    a, sigmas = inputs(**SMALL), torch.tensor([14.0, 6.0, 3.1, 1.2, 0.4, 0.0])
    noise, euler = torch.randn(1, 4, 8, 8), comfy.samplers.sampler_object("euler")
    with torch.inference_mode():
        guider = comfy.samplers.CFGGuider(applied(a["model"]))
        guider.set_conds(a["positive"], a["negative"])
        half = guider.sample(noise, 0 * noise, euler, sigmas[:3], seed=0)
        guider.sample(0 * noise, half, euler, sigmas[2:], seed=0)
    assert [text[:13] for text in shown] == ["Guided 2 of 2", "Guided 1 of 3"]


def test_only_best_changes_the_seeds_noise_and_a_small_strength_makes_a_small_change():
    a = inputs(positive=offered("SD15"), batch=4, **SMALL)
    plain, (full, report) = stock(a), guided(a, "balanced")
    assert "Start noise" not in report
    assert distance(guided(a, "balanced", 0.05)[0], plain) < 0.2 * distance(full, plain)
    assert "Start noise" in guided(a, "best")[1]


@pytest.mark.parametrize("family", ["SD15", "SD3"])
def test_the_presets_bring_regions_however_the_prompt_was_bound(family):
    with torch.inference_mode():
        with_regions, without = (bind(tiny_clip(family), extract(PAIR), s)[0] for s in (1, 0))
    a = inputs(family, positive=offered(family), **SMALL)
    samples, report = guided(a, "fast")
    assert "Regions acted" in report
    assert "cat > left of > dog (to the left)" in report
    assert torch.equal(samples, guided(a | {"positive": with_regions}, "fast")[0])
    assert "Regions acted" not in guided(a | {"positive": without}, "fast")[1]
    assert "Regions acted" not in guided(a, "paper")[1]


def test_a_single_subject_is_stock():
    a = inputs(positive=offered("SD15", "a woman in a red dress, in a green forest"), **SMALL)
    samples, report = guided(a, "best")
    assert torch.equal(samples, stock(a))
    assert report.startswith("No updates: this preset needs two subjects")


@pytest.mark.parametrize("rule", ["gradient", "percent"])
def test_a_conditioning_moves_the_latent_by_its_strength(rule):
    a = inputs(steps=1, **SMALL)

    def move(strength):
        (own,) = nodes.ConditioningSetAreaStrength().append(a["positive"], strength)
        both = a | {"positive": [*own, *a["negative"]]}
        return (guided(both, updates=1, step=Step(rule, 0.1))[0] - stock(both)).norm()

    assert float(move(0.01) / move(1)) == pytest.approx((0.01 / 1.01) / 0.5, rel=0.1)


def test_the_report_names_only_what_acted():
    a, clip = inputs(steps=8, **SMALL), tiny_clip("SD15")
    other = bound(clip, "a green hat and a pink shoe", "hat: green\nshoe: pink")
    (late,) = nodes.ConditioningSetTimestepRange().set_range(other, 0.7, 1.0)
    acted, missed = guided(a | {"positive": [*a["positive"], *late]})[1].split(
        "Not guided, because"
    )
    assert "hat" not in acted
    assert "cube: red" in acted
    assert "hat: green" in missed
    samples, report = guided(a, "fast", weights={"focus": 0, "attribute": 0, "direction": 0})
    assert torch.equal(samples, stock(a))
    assert "has a weight of 0" in report
    assert "Direction" in guided(a, "fast")[1]
    assert "Direction" not in guided(a, "fast", weights={"direction": 0})[1]
    assert "Step: up to 2% of the noise, from the preset." in guided(a, "fast")[1]
    assert "Step: a length of 1, from R-Bind Settings." in guided(a, step=Step("length", 1))[1]
    assert guided(inputs(denoise=0.0))[1] == "Not guided: the run has no steps."
