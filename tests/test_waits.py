"""A step that asks the device for a value waits for all its work. Such asks are counted here.

The model's calls run on the meta device, which has no values, so no ask can go unnoticed.
"""

import nodes
import pytest
import torch
from counting import META
from hosted import inputs, plain
from semantic_binding.binding.host.models import contexts
from semantic_binding.binding.host.sampling.run import Run
from semantic_binding.binding.methods import sharing
from test_regions import PROMPT, bind
from tiny import build, tiny_clip
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Waits(TorchDispatchMode):
    """Also counts copies to the device, for which PyTorch waits too."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, given = func.__name__.split(".")[0], tree_leaves((args, kwargs))
        tensors = [x for x in given if torch.is_tensor(x)]
        devices = {x.device for x in tensors if x.ndim or x.is_meta}
        devices |= {x for x in given if isinstance(x, torch.device)}
        if META in devices and name in ("_local_scalar_dense", "item", "is_nonzero", "equal"):
            self.count += 1
            return 1.0
        self.count += len(devices) > 1
        if len(devices) > 1 and name in ("to", "_to_copy") and args[0].is_meta:
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        return func(*args, **kwargs or {})


@torch.no_grad()
def waits(family, positive, sampler, monkeypatch):
    """In each model call."""
    model, counter, found = build(family), Waits(), []

    def on_meta(apply_model, call):
        model.model.diffusion_model.to(META)
        moved = tree_map_only(torch.Tensor, lambda x: x.to(META), call)
        counter.count = 0
        apply_model(moved["input"], moved["timestep"], **moved["c"])
        found.append(counter.count)
        return torch.zeros_like(call["input"])

    monkeypatch.setattr(Run, "device", META)
    monkeypatch.setattr(sharing, "contexts", lambda *a: [x.to(META) for x in contexts(*a)])
    model.set_model_unet_function_wrapper(on_meta)
    arguments = inputs(family, model=model, positive=positive, cfg=1.0, sampler_name=sampler)
    try:
        with counter:
            nodes.KSampler().sample(**arguments)
    finally:
        model.model.diffusion_model.to_empty(device="cpu")
    return found


@pytest.mark.parametrize("family", ["SD15", "SDXL", "SD3.5", "Flux", "ZImage", "QwenImage"])
def test_regions_add_no_wait_to_a_step(family, monkeypatch, shown):
    unbound = waits(family, plain(tiny_clip(family), PROMPT), "euler", monkeypatch)
    assert waits(family, bind(family), "euler", monkeypatch) == unbound
    assert shown[0].startswith("Regions acted")


def test_a_sampler_with_two_calls_a_step_is_asked_for_its_noise_level(monkeypatch):
    unbound = waits("SD15", plain(tiny_clip("SD15"), PROMPT), "heun", monkeypatch)
    assert waits("SD15", bind("SD15"), "heun", monkeypatch) == [count + 1 for count in unbound]
