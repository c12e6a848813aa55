"""Every sampler gets one round of moves a step, and goes on from the moved latent."""

from dataclasses import dataclass, field

import comfy.sample
import comfy.samplers
import pytest
import torch
from hosted import distance, inputs, latent
from semantic_binding.binding.host.sampling.joining import model_with
from semantic_binding.binding.host.sampling.method import Method, Request
from tiny import tiny_model

STEPS = 5


@dataclass(frozen=True, eq=False)
class Push(Request, Method):
    """Moves step 1 by `push` noise deviations, and notes what the run tells it."""

    order, moves = 0, True
    push: float | torch.Tensor
    seen: list = field(default_factory=list)  # per move, its step and x / sigma
    levels: list = field(default_factory=list)  # per model call, as the run and the call have it

    def start(self, run):
        vars(self).update(run=run, unmovable=run.unmovable)
        return [self]

    def move(self, step, x, sigma, call):
        self.seen.append((step, x / sigma))
        x += self.push * sigma * (step == 1)

    def taps(self, call):
        self.levels.append((self.run.noise_level(call), float(call.sigma[0])))
        return ()


def predicting(family, predict):
    model = tiny_model(family).clone()
    model.set_model_unet_function_wrapper(lambda _, call: predict(call["input"], call["timestep"]))
    return model


def gaussian(family):
    """The exact denoiser for pictures that are noise themselves."""

    def predict(x, sigma):
        signal = 1 if family == "SD15" else 1 - sigma[0]
        return x * signal / (signal**2 + sigma[0] ** 2)

    return predicting(family, predict)


def wrapped(name, **options):
    """As another pack wraps a stock sampler."""
    function = comfy.samplers.ksampler(name).sampler_function
    return comfy.samplers.KSAMPLER(lambda *a, **k: function(*a, **k), options)


@torch.inference_mode()
def sample(family, sampler, request=None, model=None, steps=STEPS, cut=lambda s: s, mask=None):
    model, a = model or tiny_model(family), inputs(family)
    sigmas = comfy.samplers.calculate_sigmas(model.model.model_sampling, "normal", steps)
    sampler = comfy.samplers.sampler_object(sampler) if isinstance(sampler, str) else sampler
    noise, conds = latent(model, size=(32, 32)), (a["positive"], a["negative"])
    model = model_with(model, request) if request else model
    torch.manual_seed(0)
    return comfy.sample.sample_custom(
        model, noise, 1.0, sampler, cut(sigmas), *conds, 0 * noise, mask, disable_pbar=True, seed=1
    )


def latents_seen(family, name, push):
    """Each round's x / sigma, when the model predicts zeros."""
    request = Push(push)
    sample(family, name, request, predicting(family, lambda x, _: torch.zeros_like(x)))
    # These two choose their own levels, and never call the model at the last.
    count = STEPS - (name in ("dpm_fast", "dpm_adaptive"))
    assert [step for step, _ in request.seen] == list(range(count))
    return [x for _, x in request.seen]


@pytest.mark.parametrize("family", ["SD15", "SD3"])
@pytest.mark.parametrize("name", comfy.samplers.KSampler.SAMPLERS)
def test_every_sampler_keeps_the_move(name, family):
    still, pushed = (latents_seen(family, name, push) for push in (0.0, 1.0))
    assert torch.equal(still[1], pushed[1])
    if name != "lcm":  # which keeps nothing but the model's prediction
        assert (pushed[2] - still[2]).abs().min() > 1e-3


@pytest.mark.parametrize("name", ["euler", "uni_pc", "uni_pc_bh2", "heun", "heunpp2", "dpm_fast"])
def test_a_move_is_carried_on_whole(name):
    still, pushed = (latents_seen("SD15", name, push) for push in (0.0, 1.0))
    assert distance(pushed[2] - still[2], torch.ones_like(still[2])) < 1e-3


@pytest.mark.parametrize("name", ["uni_pc", "sa_solver_pece", "heunpp2"])
def test_a_model_that_always_predicts_one_picture_ends_on_it_however_x_was_moved(name):
    model = predicting("SD15", lambda x, _: torch.ones_like(x))
    moved, still = (sample("SD15", name, request, model) for request in (Push(0.5), None))
    assert distance(moved, still) < 1e-4


@pytest.mark.parametrize("family", ["SD15", "SD3"])
@pytest.mark.parametrize("end", [None, 4])
@pytest.mark.parametrize(
    ("name", "error"),
    [("euler", 1e-3), ("dpmpp_2m", 0.03), ("euler_ancestral", 0.1), ("dpmpp_2m_sde", 0.35)],
)
def test_a_carried_move_does_what_one_on_the_samplers_own_latent_does(family, end, name, error):
    push = 0.1 * latent(tiny_model(family), size=(32, 32), seed=5)
    still, own, carried = (
        sample(family, sampler, request, gaussian(family), 12, lambda sigmas: sigmas[:end])
        for sampler, request in ((name, None), (name, Push(push)), (wrapped(name), Push(push)))
    )
    assert distance(carried - still, own - still) < error


def test_a_sampler_that_skips_its_second_calls_is_still_moved():
    request, sampler = Push(0.1), comfy.samplers.ksampler("dpmpp_2s_ancestral", {"eta": 100.0})
    sample("SD15", sampler, request, gaussian("SD15"))
    assert [step for step, _ in request.seen] == list(range(STEPS))


class OwnClass(comfy.samplers.Sampler):
    def sample(self, *args):
        return comfy.samplers.ksampler("euler").sample(*args)


@pytest.mark.parametrize(
    ("sampler", "cut", "name"),
    [
        (OwnClass(), lambda s: s, "OwnClass"),
        (wrapped("euler"), lambda s: s[:3].flip(0), "<lambda>"),
    ],
)
def test_a_sampler_that_cannot_be_followed_is_named_and_runs_as_stock(sampler, cut, name):
    request, model = Push(1.0), gaussian("SD15")
    moved, still = (sample("SD15", sampler, r, model, cut=cut) for r in (request, None))
    assert (request.unmovable, request.seen) == (name, [])
    assert torch.equal(moved, still)


@pytest.mark.parametrize("name", ["euler", "res_multistep", "heun", "dpmpp_sde", "uni_pc"])
def test_the_run_knows_each_calls_noise_level(name):
    request = Push(0.0)
    sample("SD3", name, request, steps=3)
    known, actual = zip(*request.levels, strict=True)
    assert len(known) >= 3
    assert known == pytest.approx(actual)
