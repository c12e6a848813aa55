"""A step that asks the device for a value waits for all its work. Such asks are counted here.

The model's calls run on the meta device, which has no values, so no ask can go unnoticed.
"""

import pytest
import torch
from hosted import inputs, plain, stock
from semantic_binding.lab.weightless import META, on_meta, weightless
from test_regions import PROMPT, bind
from tiny import build, tiny_clip


@torch.inference_mode()
def waits(family, positive, sampler):
    """In each model call."""
    model, found = build(family, device=META), []

    def counting(apply_model, call):
        before = counter.waits
        out = on_meta(apply_model, call)
        found.append(counter.waits - before)
        return out

    model.set_model_unet_function_wrapper(counting)
    arguments = inputs(family, model=model, positive=positive, cfg=1.0, sampler_name=sampler)
    with weightless() as counter:
        stock(arguments)
    return found


@pytest.mark.parametrize("family", ["SD15", "SDXL", "SD3.5", "Flux", "ZImage", "QwenImage"])
def test_regions_add_no_wait_to_a_step(family, shown):
    unbound = waits(family, plain(tiny_clip(family), PROMPT), "euler")
    assert waits(family, bind(family), "euler") == unbound
    assert shown[0].startswith("Regions acted")


def test_a_sampler_with_two_calls_a_step_is_asked_for_its_noise_level():
    unbound = waits("SD15", plain(tiny_clip("SD15"), PROMPT), "heun")
    assert waits("SD15", bind("SD15"), "heun") == [count + 1 for count in unbound]
