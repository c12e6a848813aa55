import gc
import weakref

import comfy.model_management
import pytest
import torch
from hosted import bound, distance, gradients, guided, inputs, latent, stock
from semantic_binding.binding.host.autograd import gradient, weights
from semantic_binding.binding.host.refusal import NoGradient
from semantic_binding.lab.bench.timing import peak_bytes
from tiny import FAMILIES, tiny_clip, tiny_model


@pytest.mark.parametrize("family", FAMILIES)
def test_the_frugal_pass_gives_the_same_gradient(family):
    model, conditioning = tiny_model(family), bound(tiny_clip(family))
    x = [latent(model, batch=2)]
    (expected,), (actual,) = (gradients(model, conditioning, x, frugal=f) for f in (False, True))
    assert distance(actual[0], expected[0]) < 1e-3
    torch.testing.assert_close(actual[1], expected[1])


@pytest.mark.parametrize("family", ["SD15", "Flux"])
def test_the_frugal_pass_is_smaller(family):
    model, conditioning = tiny_model(family), bound(tiny_clip(family))
    x = latent(model, batch=2, size=(40, 40) if family == "SD15" else (80, 80))
    full, frugal = (
        peak_bytes(lambda f=f: gradients(model, conditioning, [x], layers="all", frugal=f))
        for f in (False, True)
    )
    assert frugal < 0.6 * full


def test_joint_attention_memory_grows_linearly_with_the_image():
    model, conditioning = tiny_model("Flux"), bound(tiny_clip("Flux"))
    small, large = (
        peak_bytes(
            lambda side=side: gradients(model, conditioning, [latent(model, size=(side, 64))])
        )
        for side in (64, 256)
    )
    assert 2 < large / small < 4.1


def test_peak_memory_is_the_same_at_1_and_20_updates():
    arguments = inputs(steps=1, size=(24, 24))
    guided(arguments)
    one, twenty = (peak_bytes(lambda n=n: guided(arguments, updates=n)) for n in (1, 20))
    assert twenty < 1.02 * one


def test_a_pass_frees_its_graph_without_the_garbage_collector():
    model, seen = tiny_model("SD15").clone(), weakref.WeakValueDictionary()
    model.set_model_input_block_patch(lambda h, _: seen.setdefault(id(h), h))
    gc.disable()
    try:
        guided(inputs(model=model, steps=2))
        assert not seen
    finally:
        gc.enable()


def test_short_memory_takes_the_frugal_path_unasked(monkeypatch):
    arguments = inputs(batch=2)
    expected, report = guided(arguments)
    assert "Memory" not in report
    monkeypatch.setattr(
        comfy.model_management, "get_free_memory", lambda *a, **k: (1e6, 1e6) if k or a[1:] else 1e6
    )
    samples, report = guided(arguments)
    assert "Memory was short" in report
    assert distance(samples, expected) < 1e-3


@pytest.mark.parametrize("failures", [1, 2])
@pytest.mark.parametrize(
    "error", [torch.cuda.OutOfMemoryError(), RuntimeError("MPS backend out of memory")]
)
def test_running_out_is_retried_once(error, failures, monkeypatch):
    model, backward, left = tiny_model("SD15"), weights.input_gradient, [error] * failures
    arguments = (model, bound(tiny_clip("SD15")), [latent(model)])
    ((expected, _),) = gradients(*arguments)

    def short(*args):
        if left:
            raise left.pop()
        return backward(*args)

    monkeypatch.setattr(weights, "input_gradient", short)
    if failures == 2:
        with pytest.raises(NoGradient, match="too little memory"):
            gradients(*arguments)
    else:
        assert distance(gradients(*arguments)[0][0], expected) < 1e-3


def test_the_host_is_told_what_the_pass_needs_and_no_more(monkeypatch):
    arguments, load, asked = inputs(steps=1), comfy.model_management.load_models_gpu, []

    def recording(models, **kwargs):
        asked.append((kwargs["minimum_memory_required"], kwargs["memory_required"]))
        return load(models)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", recording)
    monkeypatch.setattr(gradient.Footprint, "needed", lambda *_, **__: 10**10)
    stock(arguments)
    guided(arguments)
    stock(arguments)
    assert max(asked[0]) < 10**10
    assert asked[1:] == [(10**10, 10**10), asked[0]]
