"""Other nodes beside the pack's, and what must hold for each of them."""

import asyncio
from functools import cache
from pathlib import Path

import comfy.model_patcher
import comfy.sd
import comfy.taesd.taesd
import nodes
import pytest
import torch
from hosted import EDITS, PROMPT, distance, gradients, inputs, make_spec, plain, stock
from semantic_binding.binding.guidance.presets import PRESETS, Settings
from semantic_binding.binding.methods import regions
from semantic_binding.binding.methods.rbind import Guided, with_rbind
from semantic_binding.lab.random_models import randomise
from tiny import tiny_clip

SUBJECTS = f"{EDITS}\n[subject] cube: a red cube\n[subject] ball: a fluffy crimson ball"


@cache
def stock_nodes():
    """The host's nodes that take a MODEL and give one."""
    for path in sorted(Path(nodes.__file__).parent.glob("comfy_extras/nodes_*.py")):
        text = path.read_text(encoding="utf-8")
        if "Model.Output" in text or 'RETURN_TYPES = ("MODEL"' in text:
            asyncio.run(nodes.load_custom_node(str(path), module_parent="comfy_extras"))
    return {
        name: node
        for name, node in nodes.NODE_CLASS_MAPPINGS.items()
        if "MODEL" in getattr(node, "RETURN_TYPES", ())
        and any(kind == "MODEL" for kind, *_ in node.INPUT_TYPES()["required"].values())
    }


@torch.inference_mode()
def executed(node, **given):
    """A node's first output, with its widgets at their defaults."""
    for name, (kind, *more) in node.INPUT_TYPES()["required"].items():
        options = more[0] if more else {}
        if name not in given:
            choices = options.get("options", kind)
            given[name] = options["default"] if "default" in options else choices[0]
    return getattr(node(), node.FUNCTION)(**given)[0]


def stock_node(name):
    if name not in stock_nodes():
        pytest.skip(f"this host has no {name}")
    return stock_nodes()[name]


def loaded(module):
    """As a loader gives a MODEL_PATCH."""
    cpu = torch.device("cpu")
    return comfy.model_patcher.ModelPatcher(randomise(module), cpu, cpu)


@cache
@torch.inference_mode()
def tiny_vae(channels, is_video=False):
    vae = comfy.sd.VAE(randomise(comfy.taesd.taesd.TAESD(latent_channels=channels)).state_dict())
    if is_video:
        vae.encode = lambda pixels, encode=vae.encode: encode(pixels)[:, :, None]
    return vae


@torch.inference_mode()
def with_regions(family, strength=1.0, listener=None):
    spec = make_spec(PROMPT, SUBJECTS)
    return regions.bind(tiny_clip(family), spec, strength, None, listener)[0]


def with_both(family, model, strength, change=lambda c: c, sample=stock, **changes):
    """The latent under Bind Prompt and R-Bind, which must both have acted."""
    reports = []
    positive = with_regions(family, strength, lambda report, _: reports.append(report))
    model = with_rbind(model, PRESETS["paper"], strength, Settings(updates=1))
    samples = sample(inputs(family, model=model, positive=change(positive), steps=3) | changes)
    facts = [str(fact)[:200] for found in reports[0].facts.values() for fact in found]
    # No layout is imposed on a picture, and a random model's attention gives none.
    has_mask = "noise_mask" in changes.get("latent_image", ())
    excuses = [regions.NoRegions.NOT_TOLD_APART] * has_mask
    assert reports[0].find(regions.NoRegions) == excuses, facts
    assert has_mask or reports[0].find(regions.Shared), facts
    assert [any(fact.skipped) for fact in reports[0].find(Guided)] == [False], facts
    return samples


def check_negligible(family, make, change=lambda c: c, sample=stock, **changes):
    """At a negligible strength the picture is stock's. `make` gives a newly patched model."""
    positive = change(plain(tiny_clip(family), PROMPT))
    expected = sample(inputs(family, model=make(), positive=positive, steps=3) | changes)
    assert distance(with_both(family, make(), 1e-9, change, sample, **changes), expected) < 1e-4


def check_gradient(model, conditioning, x, layers=None, rel=0.03):
    """Both paths give the slope of the loss."""

    def at(latents, frugal=False):
        torch.manual_seed(0)
        return gradients(model, conditioning, latents, layers=layers, frugal=frugal)

    ((gradient, _),), ((frugal, _),) = at([x]), at([x], True)
    assert distance(frugal, gradient) < 1e-3
    move = 0.003 * gradient / gradient.norm()
    (_, above), (_, below) = at([x + move, x - move])
    slope = float((above - below).sum() / 2) / float((gradient * move).sum())
    assert slope == pytest.approx(1, rel=rel), slope
    return gradient
