"""The host's whole sampler list: one round of updates a step, on the sampler's own latent."""

import comfy.samplers
import pytest
import torch
from hosted import distance, guided, inputs, stock
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.methods.rbind import RBind
from tiny import tiny_model

REFUSED = {"heunpp2", "dpm_fast", "dpm_adaptive", "sa_solver", "sa_solver_pece"}
STEPS = 5


def latents_seen(family, name, monkeypatch, push):
    """Each round's x / sigma, when step 1 is moved by `push` and the model predicts zeros."""
    seen = []

    def guide(_, step, x, sigma, call):
        seen.append((step, x / sigma))
        x += push * sigma * (step == 1)

    model = tiny_model(family).clone()
    model.set_model_unet_function_wrapper(lambda _, call: torch.zeros_like(call["input"]))
    monkeypatch.setattr(RBind, "move", guide)
    guided(inputs(family, model=model, sampler_name=name, steps=STEPS))
    assert [step for step, _ in seen] == list(range(STEPS))
    return [x for _, x in seen]


@pytest.mark.parametrize("family", ["SD15", "SD3"])
@pytest.mark.parametrize("name", comfy.samplers.KSampler.SAMPLERS)
def test_every_sampler_keeps_the_move_or_is_refused(name, family, monkeypatch):
    if name in REFUSED:
        with pytest.raises(BindingError, match=r"does not support the sampler .* Choose euler"):
            guided(inputs(family, sampler_name=name))
        return
    still, pushed = (latents_seen(family, name, monkeypatch, push) for push in (0.0, 1.0))
    assert torch.equal(still[1], pushed[1])
    if name != "lcm":  # which keeps nothing but the model's prediction
        assert (pushed[2] - still[2]).abs().min() > 1e-3


@pytest.mark.parametrize("name", ["euler", "uni_pc", "uni_pc_bh2", "heun", "dpmpp_2m"])
def test_a_move_is_carried_on_whole(name, monkeypatch):
    still, pushed = (latents_seen("SD15", name, monkeypatch, push) for push in (0.0, 1.0))
    assert distance(pushed[2] - still[2], torch.ones_like(still[2])) < 1e-3


def test_uni_pc_predicts_from_the_moved_latent_without_bias(monkeypatch):
    """A model that always predicts the same picture must end on it, however x was moved."""
    model = tiny_model("SD15").clone()
    model.set_model_unet_function_wrapper(lambda _, call: torch.ones_like(call["input"]))
    monkeypatch.setattr(RBind, "move", lambda _, step, x, *__: x.add_(0.5))
    arguments = inputs(model=model, sampler_name="uni_pc", steps=STEPS)
    assert distance(guided(arguments)[0], stock(arguments)) < 0.03
