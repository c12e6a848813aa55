"""The host may overwrite a weight once it has released it. Here it always does, with NaN."""

import comfy.hooks
import comfy.model_patcher
import comfy.ops
import comfy.quant_ops
import comfy.sd
import pytest
import torch
from hosted import bound, distance, gradients, guided, inputs, latent, stock
from neighbours import with_regions
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.host.autograd import weights
from semantic_binding.binding.host.refusal import NoGradient
from semantic_binding.lab.random_models import randomise
from tiny import build, tiny_clip, tiny_model


@pytest.fixture
def poison(monkeypatch):
    """Once called, every cast goes to a buffer that is filled with NaN on release."""
    cast, uncast, held = comfy.ops.cast_bias_weight, comfy.ops.uncast_bias_weight, {}

    def cast_to_buffer(*args, **kwargs):
        weight, bias, token = cast(*args, **kwargs)
        with torch.inference_mode():
            buffers = [None if part is None else part.detach().clone() for part in (weight, bias)]
        held[id(buffers[0])] = buffers
        return *buffers, token

    def release(layer, weight, bias, token):
        uncast(layer, weight, bias, token)
        with torch.inference_mode():
            for buffer in held.pop(id(weight), []):
                if buffer is not None:
                    buffer.fill_(torch.nan)

    def start():
        monkeypatch.setattr(comfy.ops, "cast_bias_weight", cast_to_buffer)
        monkeypatch.setattr(comfy.ops, "uncast_bias_weight", release)
        return held

    return start


@torch.inference_mode()
def lora_for(model):
    generator, lora = torch.Generator().manual_seed(1), {}
    for key, weight in model.model.state_dict().items():
        if key.startswith("diffusion_model") and key.endswith(".weight") and weight.ndim in (2, 4):
            name, ones = key.removesuffix(".weight"), [1] * (weight.ndim - 2)
            down = torch.randn(2, *weight.shape[1:], generator=generator) / weight[0].numel() ** 0.5
            lora[f"{name}.lora_down.weight"] = down
            lora[f"{name}.lora_up.weight"] = 0.2 * torch.randn(
                len(weight), 2, *ones, generator=generator
            )
    return lora


@torch.inference_mode()
def with_lora(model, shaped_as=None):
    return comfy.sd.load_lora_for_models(model, None, lora_for(shaped_as or model), 1.0, 0.0)[0]


@pytest.fixture
def low_vram(monkeypatch):
    """Once called, the host loads models as it does with no VRAM to spare."""
    load = comfy.model_patcher.ModelPatcher.partially_load

    def partially_load(self, device, extra_memory=0, **kwargs):
        return load(self, device, 1, **kwargs)

    return lambda: monkeypatch.setattr(
        comfy.model_patcher.ModelPatcher, "partially_load", partially_load
    )


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["SD15", "SDXL", "SD3.5", "Flux", "ZImage", "QwenImage"])
def test_released_weights_do_not_reach_the_gradient(family, lora, poison, low_vram):
    with torch.inference_mode():
        resident, streamed = build(family), build(family)
    conditioning, x = bound(tiny_clip(family)), [latent(resident)]
    ((expected, _),) = gradients(resident, conditioning, x)
    if lora:
        resident, streamed, without = with_lora(resident), with_lora(streamed), expected
        ((expected, _),) = gradients(resident, conditioning, x)
        assert distance(expected, without) > 0.05

    low_vram()
    held = poison()
    ((actual, _),) = gradients(streamed, conditioning, x)
    layers = [m for m in streamed.model.modules() if isinstance(m, torch.nn.Linear)]
    assert all(layer.comfy_cast_weights and bool(layer.weight_function) == lora for layer in layers)
    assert distance(actual, expected) < 1e-4
    assert not held, "a weight was left pinned"


def test_the_same_check_fails_for_a_plain_alias(poison, monkeypatch):
    def aliasing(self, name, layer, x):
        with weights.borrowed(layer, x) as cast:
            weight, bias = (None if part is None else weights.alias(part) for part in cast)
            apply = getattr(layer, "_conv_forward", torch.nn.functional.linear)
            return apply(x, weight, bias)

    model, conditioning = tiny_model("SD15"), bound(tiny_clip("SD15"))
    ((expected, losses),) = gradients(model, conditioning, [latent(model)])
    monkeypatch.setattr(weights.Differentiable, "_linear", aliasing)
    assert distance(gradients(model, conditioning, [latent(model)])[0][0], expected) < 1e-4
    poison()
    ((gradient, same_losses),) = gradients(model, conditioning, [latent(model)])
    torch.testing.assert_close(same_losses, losses)  # the forward pass shows nothing
    assert gradient.isnan().all()


def fp8_pair(operations, store):
    """A model whose linear layers hold fp8 and a scale, and one with those weights in fp32."""
    dense, stored = build("SD3"), {}
    for name, layer in dense.model.diffusion_model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            scale = layer.weight.abs().max() / 400
            stored[name] = ((layer.weight / scale).to(torch.float8_e4m3fn), scale)
            layer.weight.copy_(stored[name][0].float() * scale)
            layer.bias.copy_(layer.bias.to(torch.float8_e4m3fn))
    state = dense.model.diffusion_model.state_dict()
    for name, (weight, scale) in stored.items():
        state |= {f"{name}.{key}": value for key, value in store(weight, scale).items()}
    model = build("SD3", operations=operations(stored))
    model.model.diffusion_model.load_state_dict(state, strict=False)
    return model, dense


@pytest.mark.parametrize("kind", ["scaled", "mixed"])
def test_fp8_gradient_equals_that_of_the_weights_dequantized(kind):
    if kind == "scaled" and not hasattr(comfy.ops, "scaled_fp8_ops"):
        pytest.skip("this host loads scaled fp8 as mixed precision")
    config = {"format": "float8_e4m3fn"}
    marker = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
    with torch.inference_mode():
        if kind == "scaled":
            model, dense = fp8_pair(
                lambda _: comfy.ops.scaled_fp8_ops(override_dtype=torch.float8_e4m3fn),
                lambda weight, scale: {"weight": weight, "scale_weight": scale},
            )
        else:
            model, dense = fp8_pair(
                lambda names: comfy.ops.mixed_precision_ops(
                    dict.fromkeys(names, config), torch.float32, True
                ),
                lambda weight, scale: {
                    "weight": weight,
                    "weight_scale": scale,
                    "comfy_quant": marker,
                },
            )
    (actual, _), (expected, _) = (
        gradients(m, bound(tiny_clip("SD3")), [latent(m)])[0] for m in (model, dense)
    )
    assert distance(actual, expected) < 1e-3


@pytest.mark.parametrize("form", sorted(comfy.quant_ops.QUANT_ALGOS.keys() - {"float8_e4m3fn"}))
def test_quantized_gradient_equals_that_of_the_weights_dequantized(form, poison):
    layout = comfy.quant_ops.QUANT_ALGOS[form]["comfy_tensor_layout"]
    bits = {"bits": int(form[1])} if form.startswith("w") else {}  # as w6a8_int8
    with torch.inference_mode():
        dense = build("ZImage")
        model = build("ZImage", operations=comfy.ops.mixed_precision_ops({}, torch.float32))
        model.model.diffusion_model.load_state_dict(dense.model.diffusion_model.state_dict())
        for name, layer in model.model.diffusion_model.layers.named_modules():
            if hasattr(layer, "in_features"):
                weight = comfy.quant_ops.QuantizedTensor.from_float(
                    layer.weight.data, layout, **bits
                )
                layer.weight = torch.nn.Parameter(weight, requires_grad=False)
                layer.quant_format, layer.layout_type = form, layout
                layer._full_precision_mm = form in ("nvfp4", "mxfp8")  # as the host sets on a CPU
                expected = weight.dequantize()
                if form == "nvfp4":
                    scale = torch.linspace(0.5, 1.5, layer.in_features)
                    layer.pre_quant_scale = torch.nn.Parameter(scale, requires_grad=False)
                    expected = expected * scale
                dense.model.diffusion_model.layers.get_submodule(name).weight.copy_(expected)
    conditioning, x = bound(tiny_clip("ZImage")), [latent(dense)]
    ((expected, _),) = gradients(dense, conditioning, x)
    assert distance(gradients(model, conditioning, x)[0][0], expected) < 1e-3
    poison()
    assert distance(gradients(model, conditioning, x)[0][0], expected) < 1e-3


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_weights_cast_for_each_call(storage, poison):
    with torch.inference_mode():
        dense, model = build("Flux"), build("Flux", operations=comfy.ops.manual_cast)
        for mine, theirs in zip(model.model.modules(), dense.model.modules(), strict=True):
            if isinstance(mine, torch.nn.Linear):
                mine.weight = torch.nn.Parameter(mine.weight.to(storage), requires_grad=False)
                theirs.weight.copy_(mine.weight)
    conditioning, x = bound(tiny_clip("Flux")), [latent(dense)]
    ((expected, _),) = gradients(dense, conditioning, x)
    poison()
    assert distance(gradients(model, conditioning, x)[0][0], expected) < 1e-4


def test_a_bf16_model_has_nearly_the_fp32_gradient():
    with torch.inference_mode():
        half = build("SD3", dtype=torch.bfloat16)
    (actual, _), (expected, _) = (
        gradients(m, bound(tiny_clip("SD3")), [latent(m)], weights={"focus": 0})[0]
        for m in (half, tiny_model("SD3"))
    )
    assert torch.cosine_similarity(actual.flatten(), expected.flatten(), 0) > 0.98


def test_gguf_style_layers():
    """As in ComfyUI-GGUF: the stored weight is packed, and only the layer's own method reads it."""

    class Operations(comfy.ops.manual_cast):
        class Linear(comfy.ops.manual_cast.Linear):
            def is_ggml_quantized(self):
                return True

            def cast_bias_weight(self, like):
                shape = (self.out_features, self.in_features)
                return self.weight.view(shape).to(like) / 128, self.bias

            def forward_comfy_cast_weights(self, x):
                return torch.nn.functional.linear(x, *self.cast_bias_weight(x))

    with torch.inference_mode():
        dense, model = build("Flux"), build("Flux", operations=Operations)
        for mine, theirs in zip(model.model.modules(), dense.model.modules(), strict=True):
            if isinstance(mine, torch.nn.Linear):
                packed = (mine.weight * 128).round().clamp(-127, 127).to(torch.int8)
                mine.weight = torch.nn.Parameter(packed.flatten(), requires_grad=False)
                theirs.weight.copy_(packed / 128)
    (actual, _), (expected, _) = (
        gradients(m, bound(tiny_clip("Flux")), [latent(m)])[0] for m in (model, dense)
    )
    assert distance(actual, expected) < 1e-4


@pytest.mark.parametrize("kind", ["hook", "bypass"])
def test_a_lora_that_is_not_merged(kind, poison):
    if kind == "bypass" and not hasattr(comfy.sd, "load_bypass_lora_for_models"):
        pytest.skip("this host has no bypass LoRA")
    with torch.inference_mode():
        merged, model = with_lora(build("SD15")), build("SD15", operations=comfy.ops.manual_cast)
        conditioning, x = bound(tiny_clip("SD15")), [latent(model)]
        ((expected, _),) = gradients(merged, conditioning, x)
        if kind == "bypass":
            model = comfy.sd.load_bypass_lora_for_models(model, None, lora_for(model), 1.0, 0.0)[0]
        else:
            hooks = comfy.hooks.create_hook_lora(lora_for(model), 1.0, 0.0)
            conditioning = comfy.hooks.set_hooks_for_conditioning(conditioning, hooks)
    poison()
    assert distance(gradients(model, conditioning, x)[0][0], expected) < 1e-3


def own_linear(gain):
    class Operations(comfy.ops.manual_cast):
        class Linear(comfy.ops.manual_cast.Linear):
            def forward(self, x):
                return super().forward(x * gain)

    with torch.inference_mode():
        return build("SD15", operations=Operations)


def test_another_packs_layer_is_used_only_if_its_weight_tells_the_whole_story():
    conditioning, x = bound(tiny_clip("SD15")), [latent(tiny_model("SD15"))]
    ((expected, _),) = gradients(tiny_model("SD15"), conditioning, x)
    assert distance(gradients(own_linear(1.0), conditioning, x)[0][0], expected) < 1e-5
    with pytest.raises(BindingError, match=r"attn1\.to_q .*does not follow from its weight"):
        gradients(own_linear(1.1), conditioning, x)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_norm_of_another_kind_is_used_only_if_it_computes_the_usual_one(offset):
    class Own(comfy.ops.manual_cast.RMSNorm):
        def forward(self, x):
            return torch.rms_norm(x, (8,), self.weight + offset, self.eps)

    with torch.inference_mode():
        layer = randomise(Own(8))
    x = torch.randn(2, 8, generator=torch.manual_seed(0))
    expected = torch.rms_norm(x, (8,), layer.weight + offset)
    with weights.Differentiable([layer]).lent():
        torch.testing.assert_close(layer(x), expected)
        if offset:
            with pytest.raises(NoGradient, match="does not follow from its weight"):
                layer(x.requires_grad_())
        else:
            torch.testing.assert_close(layer(x.requires_grad_()), expected)


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [("forward", lambda x: x, "has replaced it"), ("padding_mode", "circular", "tiling node")],
)
def test_a_layer_changed_by_another_node_is_refused_by_name(attribute, value, reason):
    with torch.inference_mode():
        model = build("SD15")
    setattr(model.model.diffusion_model.input_blocks[0][0], attribute, value)
    with pytest.raises(BindingError, match=rf"input_blocks\.0\.0 .*{reason}"):
        gradients(model, bound(tiny_clip("SD15")), [latent(model)])


@pytest.mark.parametrize("family", ["ZImage", "SD3.5", "SDXL"])
def test_fp8_fast_layers_which_clamp_their_input_in_place(family):
    with torch.inference_mode():
        dense, model = build(family), build(family, operations=comfy.ops.fp8_ops)
        for mine, theirs in zip(model.model.modules(), dense.model.modules(), strict=True):
            if isinstance(mine, torch.nn.Linear):
                weight = mine.weight.to(torch.float8_e4m3fn)
                mine.weight = torch.nn.Parameter(weight, requires_grad=False)
                theirs.weight.copy_(weight)
    (actual, _), (expected, _) = (
        gradients(m, bound(tiny_clip(family)), [latent(m)])[0] for m in (model, dense)
    )
    assert distance(actual, expected) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("weight", "bias"), [(1, 0), (100, 0), (0, 1), (1e-3, 10)])
def test_the_probe_holds_for_large_activations_and_any_size_of_weight(dtype, weight, bias):
    class Own(comfy.ops.manual_cast.Linear):
        pass

    with torch.inference_mode():
        layer = randomise(Own(256, 256, dtype=dtype))
        layer.weight *= weight
        layer.bias.fill_(bias)
    x = torch.ones(1, 4, 256, dtype=dtype)
    x[0, -1, 0] = 10_000
    with weights.Differentiable([layer]).lent():
        (actual,) = torch.autograd.grad(layer(x.requires_grad_())[0, 0, 0], x)
    assert torch.equal(actual[0, 0], layer.weight[0])


class Packed(torch.nn.Module):
    """As nunchaku's layers: integer weights, and a kernel that fills an empty tensor."""

    def __init__(self, layer, says_its_size):
        super().__init__()
        self.qweight = torch.nn.Parameter((layer.weight * 64).to(torch.int8), requires_grad=False)
        if says_its_size:
            self.in_features, self.out_features = layer.in_features, layer.out_features

    def forward(self, x):
        return x.detach() @ self.qweight.to(x).T / 64


@pytest.mark.parametrize("says_its_size", [False, True])
def test_weights_with_no_gradient_are_named_and_regions_still_act(says_its_size):
    with torch.inference_mode():
        model = build("QwenImage")
        mlp = model.model.diffusion_model.transformer_blocks[0].img_mlp.net
        mlp[2] = Packed(mlp[2], says_its_size)
    with pytest.raises(NoGradient, match=r"img_mlp\.net\.2 \(Packed\).*format of its own"):
        gradients(model, bound(tiny_clip("QwenImage")), [latent(model)])
    bound_, plain_ = (
        stock(inputs("QwenImage", model=model, steps=1, positive=with_regions("QwenImage", s)))
        for s in (1.0, 0.0)
    )
    assert distance(bound_, plain_) > 1e-3


def test_a_run_on_weights_with_no_gradient_ends_and_says_so():
    with torch.inference_mode():
        model = build("QwenImage")
        for module in [*model.model.diffusion_model.transformer_blocks.modules()]:
            for name, layer in module.named_children():
                if isinstance(layer, torch.nn.Linear):
                    module.add_module(name, Packed(layer, says_its_size=False))
    arguments = inputs("QwenImage", model=model, steps=2)
    samples, report = guided(arguments)
    assert "format of its own" in report
    assert torch.equal(samples, stock(arguments))
