"""What only a CUDA card shows: its kernels, 16 bits, and weights that arrive as they are needed."""

import comfy.model_management
import comfy.model_patcher
import pytest
import torch
from hosted import bound, distance, gradients, guided, inputs, latent, stock
from neighbours import with_regions
from node_helpers import conditioning_set_values
from semantic_binding.binding.guidance.bias import Bias, in_parts
from semantic_binding.binding.guidance.maps import Layout
from semantic_binding.binding.host.attention import kernels
from test_bias import full_softmax
from test_weights import low_vram, with_lora  # noqa: F401
from tiny import FAMILIES, build, tiny_clip, tiny_model

DEVICE = comfy.model_management.get_torch_device()
pytestmark = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs TEST_ON_GPU=1 and a card")
halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@halves
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("tokens", "cells", "width"), [(77, 1023, 64), (256, 4096, 128), (1, 9, 64)]
)
@pytest.mark.parametrize("kernel", kernels._FUSED, ids=lambda kernel: kernel.name)
def test_each_kernel_gives_the_full_softmax(
    kernel, tokens, cells, width, batch, dtype, monkeypatch
):
    def choice(q, k, v, mask):
        return kernels._FUSED[2] if mask is not None and kernel == kernels._FUSED[0] else kernel

    monkeypatch.setattr(kernels, "_choice", choice)
    torch.manual_seed(0)
    layout = Layout((1, cells), tokens, tokens, tokens + cells)
    qkv = torch.randn(batch, tokens + cells, 3, 4, width).to(DEVICE, dtype).permute(2, 0, 3, 1, 4)
    gains, words = 3 * torch.randn(batch, 3, cells), torch.rand(batch, 3, tokens).round()
    bias = Bias(gains.to(DEVICE), words.to(DEVICE))
    actual = in_parts(*qkv, layout, bias, kernels.Kernels.with_totals)
    assert distance(actual, full_softmax(*qkv.float(), layout, bias)) < 4 * torch.finfo(dtype).eps


@halves
@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_regions_in_16_bits_are_as_exact_as_plain_sampling(family, dtype):
    def error(strength):
        given = inputs(family, batch=2, steps=1, positive=with_regions(family, strength))
        return distance(stock(given | {"model": build(family, dtype=dtype)}), stock(given))

    assert error(1.0) < 2 * error(0.0)


@halves
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gradient_in_16_bits_points_the_same_way(family, dtype):
    with torch.inference_mode():
        half = build(family, dtype=dtype)
    # Flux's host code multiplies the guidance by 1000, and bf16 rounds the usual 3500.
    conditioning = conditioning_set_values(with_regions(family), {"guidance": 4.0})
    x = [latent(half, batch=2)]
    actual, expected = (
        gradients(model, conditioning, x, weights={"focus": 0})[0][0].flatten()
        for model in (half, tiny_model(family))
    )
    assert torch.cosine_similarity(actual, expected, 0) > (0.999 if dtype == torch.half else 0.95)


@pytest.fixture(params=["low VRAM", "dynamic", "dynamic, card full"])
def streamed(request, low_vram, monkeypatch):  # noqa: F811
    """Turns a MODEL into one whose weights stay off the card until a layer needs them."""

    def stream(model):
        if request.param == "low VRAM":
            low_vram()
            return model
        aimdo = pytest.importorskip("comfy_aimdo")
        assert aimdo.control.devctxs or aimdo.control.init_devices([(DEVICE.index, 0)])
        monkeypatch.setattr("comfy.memory_management.aimdo_enabled", True)
        if request.param.endswith("full"):
            monkeypatch.setattr("comfy_aimdo.model_vbar.vbar_fault", lambda _: None)
        request.addfinalizer(comfy.model_management.unload_all_models)
        request.addfinalizer(comfy.model_prefetch.cleanup_prefetch_queues)
        return comfy.model_patcher.ModelPatcherDynamic(model.model, DEVICE, model.offload_device)

    return stream


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    "family", ["SD15", "SDXL", "SD3.5", "Flux", "ZImage", "QwenImage", "Krea2"]
)
def test_streamed_weights_give_the_same_gradient_and_picture(family, lora, streamed):
    with torch.inference_mode():
        resident, other = build(family), build(family)
    given = inputs(family, positive=with_regions(family), steps=3)
    conditioning, x = bound(tiny_clip(family)), [latent(resident)]

    def results(model):
        model = with_lora(model) if lora else model
        full, frugal = (gradients(model, conditioning, x, frugal=f)[0][0] for f in (False, True))
        return full, frugal, guided(given | {"model": model}, "balanced")[0]

    expected = results(resident)
    for actual, wanted in zip(results(streamed(other)), expected, strict=True):
        assert distance(actual, wanted) < 1e-3
    layers = [m for m in other.model.modules() if isinstance(m, torch.nn.Linear)]
    assert any(layer.weight.is_cpu for layer in layers)
