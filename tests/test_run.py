"""How methods join a run from a model or a conditioning, and what the run reports."""

import copy
import gc
import logging
import weakref
from dataclasses import dataclass

import comfy.hooks
import comfy.ldm.modules.attention
import comfy.sampler_helpers
import node_helpers
import nodes
import pytest
import torch
from hosted import applied, bound, distance, guided, inputs, latent, plain, stock
from semantic_binding.binding.host.attention.taps import Tap
from semantic_binding.binding.host.sampling.joining import conditioning_with, model_with
from semantic_binding.binding.host.sampling.method import Method, Request
from semantic_binding.binding.methods.inspection import inspect
from test_structure import EDITS, PROMPT, structured
from tiny import FAMILIES, build, tiny_clip, tiny_model


@dataclass(frozen=True, eq=False)
class Watch(Request, Method, Tap):
    """A whole method: it reads the first site, and notes each call's rows."""

    order = 0
    seen: list

    def start(self, run):
        vars(self).update(run=weakref.ref(run), reads=run.architecture.sites[:1])
        return [self]

    def taps(self, call):
        self.seen.append([call.rows_of(cond) for cond in self.run().conds("positive", "negative")])
        return [self]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_method_in_the_conditioning_and_the_model_joins_once_and_reads_without_harm(family):
    arguments, watch = inputs(family, steps=2, batch=2), Watch([])
    arguments["negative"] = plain(tiny_clip(family), "a red cube left of a fluffy crimson ball")
    both = {
        "model": model_with(arguments["model"], watch),
        "positive": conditioning_with(arguments["positive"], watch),
    }
    gc.disable()
    try:
        assert distance(stock(arguments | both), stock(arguments)) < 1e-5
        assert not vars(watch.run() or Method())  # the run holds nothing any more
    finally:
        gc.enable()
    assert watch.seen == [[slice(2, 4), slice(0, 2)]] * 2


def test_the_hosts_copy_for_an_area_is_not_taken_for_the_positive():
    clip, watch = tiny_clip("SD15"), Watch([])
    (area,) = nodes.ConditioningSetArea().append(plain(clip, "a cat"), 64, 64, 0, 0, 1.0)
    stock(inputs(steps=1, positive=conditioning_with(area, watch)))
    assert sorted(watch.seen, key=str) == [[None, slice(0, 1)], [slice(1, 2), None]]


@pytest.mark.parametrize("change", ["stock nodes", "plain dict", "deep copy", "other hooks"])
def test_the_method_survives_other_nodes_and_keeps_one_batch(change):
    arguments, watch = inputs(steps=1), Watch([])
    positive = conditioning_with(arguments["positive"], watch)
    if change == "stock nodes":
        positive = node_helpers.conditioning_set_values(positive, {"guidance": 3.5})
    elif change == "plain dict":
        positive = [[tensor, {**extra}] for tensor, extra in positive]
    elif change == "deep copy":
        positive = copy.deepcopy(positive, {id(watch): watch})
    else:
        group = comfy.hooks.HookGroup()
        group.add(comfy.hooks.TransformerOptionsHook({}))
        positive = comfy.hooks.set_hooks_for_conditioning(positive, group)
        arguments["negative"] = comfy.hooks.set_hooks_for_conditioning(arguments["negative"], group)
    stock(arguments | {"positive": positive})
    assert watch.seen == [[slice(1, 2), slice(0, 1)]]
    if hasattr(comfy.sampler_helpers, "cond_has_hooks"):  # which would turn dynamic VRAM off
        assert comfy.sampler_helpers.cond_has_hooks(positive) == (
            change in ("plain dict", "other hooks")
        )


def test_every_node_that_took_part_gets_the_report_and_the_log_gets_it_once(shown, caplog):
    both = structured("SD15", "values", model=applied(tiny_model("SD15")))
    with caplog.at_level(logging.INFO):
        stock(inputs(steps=2) | both)
    structure, rbind = shown
    assert structure.startswith("Applied")
    assert "\n\nR-Bind: Guided 1 of 2 steps" in structure
    assert rbind.startswith("Guided 1 of 2 steps")
    assert "\n\nStructureDiffusion: Applied" in rbind
    assert caplog.text.count("R-Bind: Guided") == 1


@pytest.mark.parametrize(
    ("how", "cause"),
    [("encoded again", "bound the prompt again"), ("model alone", "did not get this node's")],
)
def test_structure_diffusion_says_when_it_was_lost(shown, how, cause):
    both, clip = structured("SD15", "values"), tiny_clip("SD15")
    again = bound(clip, PROMPT, EDITS, both["positive"] if how == "encoded again" else None)
    samples = stock(inputs(steps=1, model=both["model"], positive=again))
    assert torch.equal(samples, stock(inputs(steps=1, positive=plain(clip, PROMPT))))
    assert shown[0].startswith("Not applied")
    assert cause in shown[0]


def test_apply_rbind_says_when_the_ksampler_overrides_it(shown):
    report = guided(inputs(steps=1, model=applied(tiny_model("SD15"))))[1]
    assert shown[0].startswith("Not guided by this node: a later R-Bind node")
    assert "taken its place" not in report


@pytest.mark.parametrize("family", ["SD15", "SD3"])
@torch.inference_mode()
def test_inspect_needs_no_gradient_and_no_pytorch_attention(family, monkeypatch):
    model, conditioning = build(family), bound(tiny_clip(family))
    (expected,), _ = inspect(model, conditioning, latent(model))
    host = comfy.ldm.modules.attention
    for module in (host, comfy.ldm.modules.diffusionmodules.mmdit):
        monkeypatch.setattr(module, "optimized_attention", host.attention_split)
    monkeypatch.setattr(comfy.ops, "scaled_dot_product_attention", None)
    for module in model.model.modules():
        if (
            isinstance(module, torch.nn.Conv2d) and module.kernel_size == (1, 1)
        ) or family == "SD3":
            module.padding_mode = "circular"  # as a tiling node does
    (actual,), _ = inspect(model, conditioning, latent(model))
    assert max(distance(a.heat, b.heat) for a, b in zip(actual, expected, strict=True)) < 1e-4
