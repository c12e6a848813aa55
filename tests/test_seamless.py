"""The stock Seamless Tiling node, whose attention takes another way through the host."""

import pytest
import torch
from comfy.ldm.modules import attention
from hosted import bound, distance, inputs, latent, stock
from neighbours import check_negligible, executed, stock_node, with_regions
from semantic_binding.binding.host.attention import taps
from semantic_binding.binding.methods.inspection import inspect
from tiny import tiny_clip, tiny_model

WRAPPING = ["Flux", "Flux3", "Krea2", "QwenImage", "QwenImage21", "ZImage", "Ideogram", "MOSS"]


def seamless(family):
    return executed(stock_node("SeamlessTiling"), model=tiny_model(family))


@pytest.mark.parametrize("family", WRAPPING)
def test_regions_and_rbind_act_and_the_picture_still_wraps(family):
    small = {"latent_image": {"samples": torch.zeros(1, 4, 8, 12)}, "cfg": 1.0}
    check_negligible(family, lambda: seamless(family), **small)
    wrapped, flat = (
        stock(inputs(family, model=m, steps=3) | small)
        for m in (seamless(family), tiny_model(family))
    )
    assert distance(wrapped, flat) > 1e-3


@pytest.mark.parametrize("family", WRAPPING)
def test_regions_equal_the_hosts_wrapping_with_a_dense_mask(family, monkeypatch):
    model, errors, joint = seamless(family), [], taps.joint

    def checked(a, read, kernels, rest):
        out, (text, image) = joint(a, read, kernels, rest), (a.layout.text, a.layout.image)
        mask = a.q.new_zeros(len(a.q), 1, a.q.shape[2], a.k.shape[2])
        mask[:, :, image, text] = a.bias.dense()
        if not a.layout.is_causal:
            mask[:, :, text, image] = a.bias.dense().mT
        options = {**kernels.arguments["transformer_options"], "semantic_binding_seamless": None}
        del options["optimized_attention_override"]
        more = {"skip_reshape": True, "transformer_options": options}
        expected = attention.attention_pytorch(a.q, a.k, a.v, a.q.shape[1], mask=mask, **more)
        errors.append(distance(out, expected))
        return out

    monkeypatch.setattr(taps, "joint", checked)
    stock(inputs(family, (8, 12), model=model, positive=with_regions(family), steps=1, cfg=1.0))
    assert max(errors) < 1e-4
    assert attention.torus_joint_attention.__module__ == "comfy.ldm.modules.torus"


@torch.inference_mode()
def test_inspect_reads_a_wrapping_model():
    model = seamless("ZImage")
    (readings,), _ = inspect(model, bound(tiny_clip("ZImage")), latent(model, size=(8, 12)))
    assert len(readings) >= 2
    assert all(reading.heat.std() > 0 for reading in readings)
