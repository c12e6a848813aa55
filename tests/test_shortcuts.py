"""The host's ways to save time must neither go around the pack, nor be lost for nothing."""

import importlib
from unittest import mock

import comfy.ops
import comfy.quant_ops
import node_helpers
import pytest
import torch
from comfy.ldm.modules import attention
from hosted import bound, distance, inputs, latent, stock
from loras import ONE, arguments, lora_for, with_stock_loader
from neighbours import with_regions
from semantic_binding.binding.host.lora.files import LoraFile
from semantic_binding.binding.host.models import architecture_of
from semantic_binding.binding.methods.inspection import inspect
from semantic_binding.binding.methods.masks import subject_masks
from semantic_binding.binding.methods.subjects import Option
from test_lora import assert_stock
from tiny import build, tiny_clip, tiny_model


@pytest.mark.parametrize("family", ["SDXL", "Anima", "ZImage"])
@torch.inference_mode()
def test_regions_leave_other_attentions_the_kernel_that_the_checkpoint_chose(family):
    if not hasattr(attention, "ComfyAttention"):
        pytest.skip("this host's checkpoints choose no kernel")
    model, calls = build(family), []
    sites = {m for site in architecture_of(model).sites for m in site.module.modules()}

    @attention.wrap_attn
    def kernel(*args, **kwargs):
        calls.append(1)
        return 0.9 * attention.attention_pytorch(*args, **kwargs)

    for module in {*model.model.modules()} - sites:
        if isinstance(module, attention.ComfyAttention):
            module.function = kernel

    def sample(strength):
        calls.clear()
        positive = with_regions(family, strength)
        return stock(inputs(family, (8, 8), model=model, positive=positive, steps=1)), len(calls)

    (faint, count), (without, expected) = sample(1e-6), sample(0.0)
    assert count == expected > 0
    assert distance(faint, without) < 1e-5


@pytest.mark.parametrize("use", ["regions", "lora", "inspect", "masks"])
@torch.inference_mode()
def test_no_recorded_block_is_replayed_under_a_tap(use):
    """On a card, the host records these networks' blocks if `malloc_graph_enabled` says so."""
    model, seen = tiny_model("Flux3"), []
    prefetch = importlib.import_module("comfy.model_prefetch")

    def begin(_):
        with mock.patch("comfy.memory_management.aimdo_enabled", True):
            seen.append(prefetch.malloc_graph_enabled(torch.device("cuda")))

    x, given = latent(model, size=(8, 8)), inputs("Flux3", (8, 8), steps=1, cfg=1.0)
    with mock.patch.object(prefetch, "malloc_graph_begin", begin):
        if use == "regions":
            stock(given | {"positive": with_regions("Flux3")})
        elif use == "lora":
            stock(arguments("Flux3", [Option("cube", lora_for("Flux3"))], ONE, cfg=1.0))
        elif use == "inspect":
            inspect(model, bound(tiny_clip("Flux3")), x)
        else:
            subject_masks(model, with_regions("Flux3"), x, "")
        stock(given)
    assert seen == [False, True]


@pytest.mark.parametrize("family", ["QwenImage21", "Flux3", "MOSS"])
@torch.inference_mode()
def test_a_lora_reaches_an_int8_layer_that_is_fused_with_its_activation(family, shown):
    dense = build(family)
    model = build(family, operations=comfy.ops.mixed_precision_ops({}, torch.float32))
    for name, layer in model.model.diffusion_model.named_modules():
        if hasattr(layer, "in_features"):
            own = dense.model.diffusion_model.get_submodule(name)
            layer.weight = own.weight
            layer.bias = own.bias
            if name.endswith(("mlp_out", "img_mlp.out", "ffn_down")):
                layout = layer.layout_type = "TensorWiseINT8Layout"
                weight = comfy.quant_ops.QuantizedTensor.from_float(own.weight.data, layout)
                layer.weight = torch.nn.Parameter(weight, requires_grad=False)
                layer.quant_format = "int8_tensorwise"
    file = lora_for(family, text=False, only=lambda name: name.endswith(("mlp_out", "ffn_down")))
    actual, without = (
        stock(arguments(family, options, ONE, model=model))
        for options in ([Option("cube", file, 3.0)], [])
    )
    assert "acted in the whole picture" in shown[0]
    assert "did not run" not in shown[0]
    assert distance(actual, without) > 0.01


@pytest.mark.parametrize("family", ["Flux3", "MOSS", "QwenImage21"])
def test_a_lora_reaches_the_references_that_the_host_would_prepare_once(family):
    file, model = lora_for(family, text=False), tiny_model(family)
    references = {"reference_latents": [latent(model, size=(6, 10), seed=3)]}

    def sample(given):
        positive = node_helpers.conditioning_set_values(given["positive"], references)
        return stock(given | {"positive": positive, "steps": 2, "cfg": 1.0})

    actual, without = (sample(arguments(family, o, ONE)) for o in ([Option("cube", file)], []))
    assert_stock(actual, sample(with_stock_loader(family, file, edits=ONE)), without)
    assert "extra_conds" not in vars(model.model)


def test_a_setting_in_a_loras_file_is_left_out_and_counted(shown):
    file = lora_for("ZImage", text=False)
    setting = torch.tensor(list(b'{"attention": "comfy_kitchen_int8"}'), dtype=torch.uint8)
    more = {"diffusion_model.layers.0.attention.comfy_attention.config": setting}
    actual, expected = (
        stock(arguments("ZImage", [Option("cube", one)], ONE))
        for one in (LoraFile("a", file.tensors | more), file)
    )
    assert torch.equal(actual, expected)
    assert "match nothing here: 1." in shown[0]
