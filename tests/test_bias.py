"""The quick forms of a biased attention, against the full softmax."""

import comfy.hooks
import pytest
import torch
from hosted import distance, inputs, stock
from hypothesis import given
from hypothesis import strategies as st
from semantic_binding.binding.guidance.bias import Bias, in_parts
from semantic_binding.binding.guidance.maps import Layout
from semantic_binding.binding.host.attention import attending, kernels, texts
from semantic_binding.binding.host.attention.kernels import Kernels
from semantic_binding.binding.host.models import architecture_of
from test_regions import bind, both
from test_weights import lora_for
from tiny import build, tiny_model

gaps = st.integers(0, 5)


def full_softmax(q, k, v, layout, bias):
    logits = q @ k.mT / q.shape[-1] ** 0.5
    logits[:, :, layout.image, layout.text] += bias.dense()
    logits[:, :, layout.text, layout.image] += bias.dense().mT
    return logits.softmax(-1) @ v


@given(st.integers(1, 20), st.integers(1, 30), st.tuples(gaps, gaps, gaps), st.booleans(), gaps)
def test_in_parts_wherever_the_text_lies(tokens, cells, gaps, is_text_first, cached):
    (before, _, after), device = gaps, tiny_model("SD3").load_device
    count = tokens + cells + sum(gaps)
    second = count - after - (cells if is_text_first else tokens)
    text_at, start = (before, second) if is_text_first else (second, before)
    layout = Layout((1, cells), tokens, start, count, text_at=text_at)
    torch.manual_seed(count)
    q, k, v = torch.randn(3, 2, 3, count + cached, 16).to(device)
    q = q[:, :, :count]  # cached references have keys, and no queries
    bias = Bias(5 * torch.randn(2, 3, cells).to(q), torch.rand(2, 3, tokens).round().to(q))
    actual = in_parts(q, k, v, layout, bias, Kernels.with_totals)
    assert distance(actual, full_softmax(q, k, v, layout, bias)) < 1e-5


def projections(model, positive):
    """The picture, and how often the first site made keys."""
    calls, layer = [], architecture_of(model).sites[0].module.to_k
    with layer.register_forward_hook(lambda *_: calls.append(1)):
        return stock(inputs(model=model, positive=positive, cfg=1.0, steps=5)), len(calls)


def without_room(monkeypatch):
    for name in ("_KEPT_BYTES", "_OF_FREE_MEMORY"):
        monkeypatch.setattr(texts, name, 0)


def test_own_encodings_are_projected_once_if_there_is_room(monkeypatch):
    kept, few = projections(tiny_model("SD15"), bind("SD15"))
    without_room(monkeypatch)
    again, many = projections(tiny_model("SD15"), bind("SD15"))
    assert (few, many) == (5 + 1, 5 + 3)
    assert torch.equal(kept, again)


@torch.inference_mode()
def test_own_encodings_follow_a_lora_that_changes_during_the_run(monkeypatch):
    model, frames = build("SD15"), comfy.hooks.HookKeyframeGroup()
    for strength, start in ((1.0, 0.0), (0.0, 0.1)):
        frames.add(comfy.hooks.HookKeyframe(strength, start))
    hooks = comfy.hooks.create_hook_lora(lora_for(model), 1.0, 0.0)
    hooks.set_keyframes_on_hooks(frames)
    positive = comfy.hooks.set_hooks_for_conditioning(bind("SD15"), hooks)
    actual = projections(model, positive)[0]
    without_room(monkeypatch)
    assert torch.equal(actual, projections(model, positive)[0])


@pytest.mark.parametrize("family", ["SD3.5", "Flux", "ZImage", "QwenImage"])
def test_sampling_widens_no_head(family, monkeypatch):
    monkeypatch.setattr(attending, "widened", None)
    bound, unbound = both(family, steps=1)
    assert not torch.equal(stock(bound), stock(unbound))


@pytest.mark.parametrize("choice", kernels._FUSED)
def test_each_of_cudas_kernels_gives_one_total_per_query(choice, monkeypatch):
    """On the meta device, which knows their arguments and shapes."""
    monkeypatch.setattr(kernels, "_choice", lambda *_: choice)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    q, k, mask = (torch.empty(2, h, n, 16, device="meta") for h, n in ((3, 45), (3, 16), (1, 45)))
    out, totals = Kernels.with_totals(q, k, k, mask)
    assert (out.shape, totals.shape) == (q.shape, q.shape[:3])
