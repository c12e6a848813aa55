"""What only a trained model can show. These are tiny models, not Stable Diffusion."""

import random
from dataclasses import replace

import comfy.samplers
import literal
import nodes
import numpy as np
import pytest
import torch
from hosted import bound, distance, guided, plain
from hypothesis import given
from hypothesis import strategies as st
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.extract import extract
from semantic_binding.binding.guidance.presets import PRESETS, Settings
from semantic_binding.binding.guidance.step import Step
from semantic_binding.binding.host.text.conditioning import KEY
from semantic_binding.binding.methods.noise import best_noise, candidate
from semantic_binding.binding.methods.rbind import with_rbind
from semantic_binding.binding.methods.regions import offer
from semantic_binding.lab.bench import quality
from semantic_binding.lab.bench.methods import METHODS, draw
from semantic_binding.lab.extract import to_row
from semantic_binding.lab.ground import characters, counts, examples, figures, judge, models, scenes
from semantic_binding.lab.ground.worlds import world_of
from semantic_binding.nodes.inspection import InspectBindings

PROMPT = "a red ring left of a blue cross"
EDITS = "ring: red\ncross: blue\nring > left of > cross"


@pytest.fixture(scope="module")
def grounded():
    with torch.inference_mode():
        return models.load("unet_grounded")


def arguments(loaded, batch=1, **changes):
    model, clip, _ = loaded
    return {
        **{"model": model, "seed": 7, "steps": 8, "cfg": 3.0, "denoise": 1.0},
        **{"sampler_name": "euler", "scheduler": "normal"},
        **{"positive": bound(clip, PROMPT, EDITS), "negative": plain(clip)},
        "latent_image": {"samples": torch.zeros(batch, 3, 32, 32)},
    } | changes


@given(st.integers(0, 10**6), st.integers(1, 3))
def test_the_judge_accepts_a_drawn_scene_and_no_change_to_its_caption(seed, count):
    rng = random.Random(seed)
    scene = scenes.random_scene(rng, scenes.random_caption(rng, count).things)
    picture, things = scenes.draw(scene), tuple((thing.colour, thing.shape) for thing in scene)
    assert judge.is_right(picture, scenes.Caption(things))
    assert not judge.is_right(picture, scenes.Caption(things[1:]))
    assert not judge.is_right(
        np.roll(picture, 3, 0) * (np.arange(32) % 2)[:, None], scenes.Caption(things)
    )
    if count == 2:
        (a, first), (b, second) = things
        assert not judge.is_right(picture, scenes.Caption(((b, first), (a, second))))
        verdicts = {r: judge.is_right(picture, scenes.Caption(things, r)) for r in scenes.RELATIONS}
        assert any(verdicts.values())
        assert not (verdicts["left of"] and verdicts["right of"])
        assert not verdicts["above"] or scene[0].top < scene[1].top


def test_the_extractor_reads_the_benchmarks_captions():
    for caption in (c for kind in scenes.SETS for c in scenes.captions(kind, 20, False)):
        row = to_row(extract(str(caption)))
        assert [(colour, shape) for shape, colour in row["attributes"]] == [*caption.things]
        assert [words for _, words, _ in row["relations"]] == [*filter(None, [caption.relation])]


def test_the_weights_are_small():
    assert all((models.WEIGHTS / f"{n}.safetensors").stat().st_size <= 4e6 for n in models.RECIPES)


def test_a_run_equals_algorithm_1_on_a_model_that_predicts_the_clean_image(grounded):
    given_, alpha = arguments(grounded), 4.0
    model = models.load("unet_grounded")[0].model  # outside inference mode
    positive, negative = (given_[name][0][0].clone() for name in ("positive", "negative"))
    targets = given_["positive"][0][1][KEY][0].targets
    sigmas = comfy.samplers.calculate_sigmas(model.model_sampling, "normal", 8)
    signal, noise = (1 + sigmas**2) ** -0.5, sigmas * (1 + sigmas**2) ** -0.5

    def network(z, i, context):
        t = model.model_sampling.timestep(sigmas[i : i + 1]).float()
        return literal.forward(
            lambda options: model.diffusion_model(z, t, context, transformer_options=options),
            lambda options, *_: options["block"] in (("input", 1), ("output", 2)),
        )

    z = torch.randn(1, 3, 32, 32, generator=torch.manual_seed(7))
    for i in range(4):  # the first half, while the latent still shows every move
        for _ in range(2 if i < 2 else 0):
            z = z.detach().requires_grad_()
            loss = literal.losses(network(z, i, positive)[1].view(8, 8, -1), targets).sum()
            z = z - alpha * torch.autograd.grad(loss, z)[0]
        with torch.no_grad():
            clean = torch.lerp(network(z, i, negative)[0], network(z, i, positive)[0], 3.0)
            z = signal[i + 1] * clean + noise[i + 1] * (z - signal[i] * clean) / noise[i]

    @torch.inference_mode()
    def sampled(patcher):
        shared = (8, 3.0, "euler", "normal", given_["positive"], given_["negative"])
        rest = (given_["latent_image"], 0, 4, "enable")
        return nodes.KSamplerAdvanced().sample(patcher, "enable", 7, *shared, *rest)[0]["samples"]

    expected = z / signal[4]
    own = Settings(step=Step("gradient", alpha), layers="input.1, output.2", window=0.25)
    assert distance(sampled(with_rbind(grounded[0], PRESETS["paper"], 1, own)), expected) < 2e-4
    assert distance(sampled(grounded[0]), expected) > 0.02


@pytest.mark.parametrize(
    ("name", "kind", "gain"),
    [("mmdit", "two", 0.25), ("unet_grounded", "relation", 0.4), ("counts_unet", "count", 0.3)],
)
def test_the_updates_alone_give_a_clear_gain(name, kind, gain):
    loaded = models.load(name)
    without, with_ = (
        quality.measure(loaded, m, None, world_of(name).captions(kind, 5, True), True)
        for m in ("plain", "updates")
    )
    assert with_["right"] > without["right"] + gain


def test_tuning_and_reported_prompts_are_apart():
    for world in (scenes, counts):
        for kind in world.SETS:
            assert not {*world.captions(kind, 200, True)} & {*world.captions(kind, 200, False)}


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(0, 1))
def test_the_judge_counts(seed, count, others):
    rng = random.Random(seed)
    caption = counts.random_caption(rng, count, others)
    assert counts.Caption.parse(str(caption)) == caption
    picture = scenes.draw(scenes.random_scene(rng, caption.things, gap=1))
    assert judge.is_right(picture, caption)
    assert not judge.is_right(picture, counts.Caption(caption.things[:1] + caption.things))


@pytest.mark.parametrize("method", ["structure", "syngen"])
def test_each_baseline_changes_the_picture(grounded, method):
    caption = scenes.Caption.parse(PROMPT)
    a, b = (draw(*grounded[:2], METHODS[m], Settings(), caption, 0, 1) for m in ("plain", method))
    assert b.isfinite().all()
    assert not torch.equal(a, b)


def test_the_noise_choice_follows_from_an_images_own_noise(grounded):
    together, report = guided(arguments(grounded, 3), "balanced", candidates=6)
    third = {"samples": torch.zeros(1, 3, 32, 32), "batch_index": [2]}
    alone, own = guided(arguments(grounded, latent_image=third), "balanced", candidates=6)
    numbers = report.split("Start noise: ")[1].split(" of ")[0].split(", ")
    assert set(numbers) != {"1"}
    assert f"Start noise: {numbers[2]} of 6" in own
    assert distance(alone, together[2:]) < 0.01
    assert "Start noise" not in guided(arguments(grounded), "balanced", candidates=1)[1]
    picture = {"samples": together[:1]}
    assert "Start noise" not in guided(arguments(grounded, latent_image=picture), "balanced")[1]


def test_the_seeds_own_noise_is_first_and_wins_ties():
    noise = torch.randn(2, 3, 4, 4)
    assert torch.equal(best_noise(noise, 4, lambda _: torch.zeros(2))[0], noise)
    best, numbers = best_noise(noise, 4, lambda n: (n - candidate(noise, 2)).flatten(1).norm(dim=1))
    assert numbers == [2, 2]
    assert torch.equal(best.flatten(1).sort().values, noise.flatten(1).sort().values)


@torch.inference_mode()
def test_guidance_stops_once_the_bindings_hold(grounded):
    given_ = arguments(grounded, steps=20, positive=offer(grounded[1], extract(PROMPT)))
    weights = {"focus": 0}
    assert "nothing was left to correct" in guided(given_, "balanced", weights=weights)[1]
    assert "nothing was left" not in guided(given_, "paper")[1]


def test_a_long_prompt_binds_its_most_useful_entities_and_lists_the_rest(grounded):
    names = [f"thing{i}" for i in range(33)]
    positive = bound(grounded[1], " ".join([*names, PROMPT]), "\n".join([*names, EDITS]))
    report = guided(arguments(grounded, positive=positive, steps=2), "balanced")[1]
    assert "ring > left of > cross" in report
    assert "32 most useful entities: thing30, thing31, thing32." in report
    assert "Left out" not in guided(arguments(grounded, positive=positive, steps=2), "paper")[1]


@torch.inference_mode()
def test_inspect_tells_a_right_picture_from_a_wrong_one(grounded, tmp_path, monkeypatch):
    monkeypatch.setattr("folder_paths.temp_directory", str(tmp_path))
    right = [scenes.Thing("red", "ring", 8, 0), scenes.Thing("blue", "cross", 12, 20)]
    wrong = [scenes.Thing("blue", "ring", 8, 20), scenes.Thing("red", "cross", 12, 0)]
    pictures = torch.from_numpy(np.stack([scenes.draw(right), scenes.draw(wrong)]))
    model, latent = grounded[0], {"samples": pictures.movedim(-1, 1)}
    conditioning, calls = bound(grounded[1], PROMPT, EDITS), []
    with model.model.diffusion_model.register_forward_pre_hook(
        lambda _, a: calls.append(a[0].requires_grad)
    ):
        sheets, report = InspectBindings.execute(
            model, conditioning, latent, (pictures + 1) / 2
        ).args
    assert calls == [False]
    assert sheets.shape[::3] == (2, 3)
    first, second = report.split("Image 2")
    assert "closer to" not in first
    assert "ring > left of > cross (the maps lie that way)" in first
    assert "ring: red (closer to cross)" in second
    assert "(the maps do not lie that way)" in second
    with pytest.raises(BindingError, match="2 latents and 1 images"):
        InspectBindings.execute(model, conditioning, latent, pictures[:1])
    with pytest.raises(BindingError, match="Put Bind Prompt"):
        InspectBindings.execute(model, plain(grounded[1], PROMPT), latent)


@given(st.integers(0, 10**6), st.sampled_from(characters.SETS))
def test_the_characters_judge_accepts_a_drawn_scene_and_no_change_to_it(seed, kind):
    rng = random.Random(seed)
    caption = characters.random_caption(rng, kind)
    assert characters.Caption.parse(str(caption)) == caption
    scene = characters.random_scene(rng, caption, shuffled=False)
    picture = characters.draw(scene, caption.background)
    assert figures.judge(picture, caption) == (True, False)
    first, second, *rest = caption.characters
    swapped = (replace(first, hat=second.hat), replace(second, hat=first.hat), *rest)
    assert figures.judge(picture, replace(caption, characters=swapped)) == (False, False)
    assert figures.judge(picture, replace(caption, characters=(first, *rest))) == (False, True)
    assert not figures.judge(
        picture, replace(caption, background=None if caption.background else "teal")
    )[0]
    if kind == "places" or caption.verb == "riding":
        a, b = scene
        traded = [replace(a, who=b.who), replace(b, who=a.who)]
        assert not figures.judge(characters.draw(traded), caption)[0]


def test_no_model_of_the_characters_trains_on_a_reported_prompt():
    rng = random.Random(0)
    reported = {c for kind in characters.SETS for c in characters.captions(kind, 300, False)}
    assert not reported & {examples.training_caption(rng) for _ in range(3000)}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("characters_unet", "same"), ("characters_mmdit", "places"), ("characters_t5", "different")],
)
def test_regions_give_each_character_its_clothes_in_8_steps_at_cfg_1(name, kind):
    loaded, prompts = models.load(name), characters.captions(kind, 4, True)
    without, with_ = (
        quality.measure(loaded, m, None, prompts, True, steps=8, cfg=1.0)["right"]
        for m in ("plain", "regions")
    )
    assert with_ > without + 0.3
