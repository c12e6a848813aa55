"""The host may overwrite a weight once it has released it. Here it always does, with NaN."""

import comfy.model_patcher
import comfy.ops
import comfy.sd
import pytest
import torch
from hosted import bound, build, distance, gradients, latent, tiny_clip, tiny_model
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.host import weights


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
def with_lora(model):
    generator, lora = torch.Generator().manual_seed(1), {}
    for key, weight in model.model.state_dict().items():
        if key.startswith("diffusion_model") and key.endswith(".weight") and weight.ndim in (2, 4):
            name, ones = key.removesuffix(".weight"), [1] * (weight.ndim - 2)
            down = torch.randn(2, *weight.shape[1:], generator=generator) / weight[0].numel() ** 0.5
            lora[f"{name}.lora_down.weight"] = down
            lora[f"{name}.lora_up.weight"] = 0.2 * torch.randn(
                len(weight), 2, *ones, generator=generator
            )
    return comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0]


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
@pytest.mark.parametrize("family", ["SD15", "SDXL", "SD3.5"])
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


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [("forward", lambda x: x, "bypass LoRA"), ("padding_mode", "circular", "tiling node")],
)
def test_a_layer_changed_by_another_node_is_refused_by_name(attribute, value, reason):
    with torch.inference_mode():
        model = build("SD15")
    setattr(model.model.diffusion_model.input_blocks[0][0], attribute, value)
    with pytest.raises(BindingError, match=rf"input_blocks\.0\.0 .*{reason}"):
        gradients(model, bound(tiny_clip("SD15")), [latent(model)])
