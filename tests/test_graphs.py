"""R-Bind inside the graphs that people build."""

import comfy.samplers
import nodes
import pytest
import torch
from comfy_extras import nodes_custom_sampler as custom
from comfy_extras.nodes_pag import PerturbedAttentionGuidance
from comfy_extras.nodes_perpneg import Guider_PerpNeg
from hosted import applied, bound, distance, gradients, guided, inputs, latent, stock
from semantic_binding.binding.guidance.step import Step
from semantic_binding.binding.methods.inspection import inspect
from semantic_binding.binding.methods.rbind import RBind
from tiny import FAMILIES, tiny_clip, tiny_model


@pytest.fixture
def moves(monkeypatch):
    """Each guided step's number, and how it moved the sampler's latent."""
    found, guide = [], RBind.move

    def recording(run, step, x, *rest):
        before = x.clone()
        guide(run, step, x, *rest)
        if not torch.equal(x, before):
            found.append((step, x - before))

    monkeypatch.setattr(RBind, "move", recording)
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_updates_lower_the_loss(family, moves):
    """EmptyLatentImage's four channels, one step, cfg 1."""
    arguments = inputs(family, steps=1, cfg=1.0)
    model = arguments["model"]
    guided(arguments, updates=3, step=Step("length", 0.1))
    ((_, move),) = moves
    sampling = model.get_model_object("model_sampling")
    sigma = comfy.samplers.calculate_sigmas(sampling, "normal", 1)[0]
    noise = torch.randn(move.shape, generator=torch.manual_seed(arguments["seed"]))
    x = sampling.noise_scaling(sigma, noise, torch.zeros_like(noise), True)
    (_, before), (_, after) = gradients(model, arguments["positive"], [x, x + move], float(sigma))
    assert after.sum() < before.sum()


@pytest.mark.parametrize(("steps", "updates"), [(1, 1), (2, 1), (4, 2), (8, 3)])
def test_a_few_step_model_is_guided_in_its_first_steps(steps, updates, moves):
    guided(inputs("Flux", steps=steps, cfg=1.0, size=(8, 8), scheduler="simple"), "balanced")
    assert [step for step, _ in moves] == list(range(updates))


@pytest.mark.parametrize("family", ["SD15", "QwenImage"])
def test_the_update_is_zero_outside_an_inpainting_mask(family, moves):
    mask = torch.zeros(1, 1, 16, 16)
    mask[..., 8:] = 1
    source = {"samples": latent(tiny_model(family)), "noise_mask": mask}
    _, report = guided(inputs(family, latent_image=source), "best")
    assert "Start noise" not in report
    assert moves
    assert all(move[..., 8:].any() and not move[..., :8].any() for _, move in moves)


def test_img2img_is_guided_while_the_noise_is_high(moves):
    source = {"samples": latent(tiny_model("SD15"))}
    guided(inputs(latent_image=source, denoise=0.7, steps=10), "balanced")
    assert not moves
    guided(inputs(latent_image=source, denoise=0.9, steps=10), "balanced")
    assert moves[0][0] == 0
    assert moves[-1][0] < 3


def test_one_patched_model_samples_a_portrait_and_then_a_crop():
    patched = applied(tiny_model("SD3"))
    stock(inputs("SD3", model=patched, size=(152, 104), steps=1, cfg=1.0))
    other = bound(tiny_clip("SD3"), "a green hat", "hat: green")
    crop = inputs("SD3", size=(40, 40), steps=1, positive=other)
    assert torch.equal(stock(crop | {"model": patched}), guided(crop)[0])


@pytest.mark.parametrize("kind", ["basic", "cfg", "dual", "perpneg"])
@torch.inference_mode()
def test_every_stock_guider_makes_the_same_first_move(kind, moves):
    a = inputs()
    guided(a)
    expected, model = moves.pop(0)[1], applied(a["model"])
    moves.clear()
    guider, conds, scales = {
        "basic": (custom.Guider_Basic, 1, ()),
        "cfg": (comfy.samplers.CFGGuider, 2, (3.0,)),
        "dual": (custom.Guider_DualCFG, 3, (3.0, 2.0)),
        "perpneg": (Guider_PerpNeg, 3, (3.0, 1.0)),
    }[kind]
    guider = guider(model)
    guider.set_conds(a["positive"], *[a["negative"]] * (conds - 1))
    if scales:
        guider.set_cfg(*scales)
    sigmas = comfy.samplers.calculate_sigmas(model.model.model_sampling, "normal", 4)
    node = custom.SamplerCustomAdvanced()
    euler = comfy.samplers.sampler_object("euler")
    node.sample(custom.Noise_RandomNoise(1), guider, euler, sigmas[:3], a["latent_image"])
    assert [step for step, _ in moves] == [0, 1]  # the first half of the whole schedule
    assert torch.equal(moves[0][1], expected)


def test_pag_does_not_change_the_gradient(moves):
    guided(inputs(steps=2))
    node = PerturbedAttentionGuidance()
    model = getattr(node, "execute", None) or node.patch
    arguments = inputs(steps=2, model=model(tiny_model("SD15"), 3.0)[0])
    samples, _ = guided(arguments)
    assert torch.equal(moves[0][1], moves[1][1])
    assert distance(samples, guided(inputs(steps=2))[0]) > 1e-3


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_inspect_reads_every_family_even_through_a_patched_model(family):
    model = tiny_model(family)
    area = nodes.ConditioningSetArea().append(bound(tiny_clip(family)), 64, 128, 64, 0, 1.0)[0]
    conditioning = area if family == "SD15" else bound(tiny_clip(family))
    readings, _ = inspect(applied(model), conditioning, latent(model, batch=2, size=(16, 24)))
    labels = ["cube", "ball", "cube: red", "ball: fluffy", "ball: crimson", "cube > left of > ball"]
    assert [[reading.label for reading in row] for row in readings] == [labels] * 2
    heat = readings[1][0].heat
    assert heat.shape == (16, 24)
    assert heat[:, 8:16].all()
    assert heat[:, :8].any() == (family != "SD15")
