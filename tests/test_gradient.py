import comfy.ldm.modules.attention
import literal
import pytest
import torch
from hosted import (
    FAMILIES,
    bound,
    build,
    distance,
    during_sampling,
    gradients,
    latent,
    tiny_clip,
    tiny_model,
)
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.host.conditioning import KEY

SIGMA = 0.8
# Each family's default layers, said another way.
READS = {
    "SD15": lambda options, number, positions: positions == 5 * 4,
    "SD20": lambda options, number, positions: positions == 5 * 4,
    "SDXL": lambda options, number, positions: options["block"] in (("output", 0), ("output", 1)),
    "SD3": lambda options, number, positions: number in (1, 2),
    "SD3.5": lambda options, number, positions: number in (1, 2),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_gradient_equals_the_full_uncut_pass(family):
    model, conditioning = tiny_model(family), bound(tiny_clip(family))
    assert all(p.is_inference() for p in model.model.parameters())
    x = latent(model, batch=2, size=(19, 13))  # odd, and not square
    ((gradient, losses),) = gradients(model, conditioning, [x], SIGMA)

    ordinary = build(family).model  # the same weights, outside inference mode
    conds = during_sampling(
        model, conditioning, x, lambda g, _: g.conds["positive"][0]["model_conds"]
    )
    context, y = (
        conds[k].cond.clone().repeat_interleave(2, 0) if k in conds else None
        for k in ("c_crossattn", "y")
    )
    sigma, sampling = torch.full((2,), SIGMA), ordinary.model_sampling
    z = sampling.calculate_input(sigma, x.requires_grad_())
    _, maps = literal.forward(
        ordinary.diffusion_model, z, sampling.timestep(sigma).float(), context, READS[family], y
    )
    grid = (10, 7) if family.startswith("SD3") else (5, 4)
    targets = conditioning[0][1][KEY][0].targets
    expected = torch.stack([literal.losses(image.unflatten(0, grid), targets) for image in maps])
    torch.testing.assert_close(losses, expected.detach(), rtol=1e-3, atol=1e-5)
    assert distance(gradient, torch.autograd.grad(expected.sum(), x)[0]) < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_gradient_equals_finite_differences(family):
    model, conditioning = tiny_model(family), bound(tiny_clip(family))
    x = latent(model)
    ((gradient, _),) = gradients(model, conditioning, [x])
    for seed in (1, 2):
        noise = latent(model, seed=seed)
        move = 0.01 * (gradient / gradient.norm() + noise / noise.norm())
        (_, above), (_, below) = gradients(model, conditioning, [x + move, x - move])
        assert float((above - below).sum() / 2) == pytest.approx(
            float((gradient * move).sum()), rel=0.02
        )


@pytest.mark.parametrize("family", ["SD15", "SD3.5"])
def test_an_image_does_not_depend_on_its_batch_mates(family):
    model, conditioning = tiny_model(family), bound(tiny_clip(family))
    x = latent(model, batch=3)
    (together, _), (alone, _) = gradients(model, conditioning, [x, x[1:2]])
    assert distance(together[1:2], alone) < 1e-3


@pytest.mark.parametrize(
    ("family", "last", "unneeded"),
    [
        ("SD15", "output_blocks.5.1", "output_blocks.5.1.proj_out"),
        ("SD3", "joint_blocks.2", "joint_blocks.2.x_block.mlp"),
    ],
)
def test_the_pass_stops_early_and_leaves_no_weight_gradient(family, last, unneeded):
    model = tiny_model(family)
    network, ran = model.model.diffusion_model, []
    with (
        network.get_submodule(last).register_forward_pre_hook(lambda *_: ran.append(last)),
        network.get_submodule(unneeded).register_forward_pre_hook(lambda *_: ran.append(unneeded)),
    ):
        gradients(model, bound(tiny_clip(family)), [latent(model)])
    assert ran == [last]
    assert all(parameter.grad is None for parameter in network.parameters())


@pytest.mark.parametrize("weight", [1.0, 1e-5, 300.0])
def test_fp16_gradients_neither_underflow_nor_overflow(weight):
    with torch.inference_mode():
        half = build("SD15", dtype=torch.float16)
    conditioning, x = bound(tiny_clip("SD15")), [latent(half)]
    ((expected, _),) = gradients(tiny_model("SD15"), conditioning, x)
    ((actual, _),) = gradients(half, conditioning, x, weights=(weight,) * 3)
    assert distance(actual / weight, expected) < 0.1


def with_options(model, **options):
    patched = model.clone()
    patched.model_options["transformer_options"].update(options)
    return patched


@pytest.mark.parametrize("family", ["SD15", "SD3"])
def test_another_attention_override_is_chained_unless_it_has_no_backward(family):
    model, conditioning = tiny_model(family), bound(tiny_clip(family))
    x = [latent(model)]

    def gradient(override):
        return gradients(
            with_options(model, optimized_attention_override=override), conditioning, x
        )[0][0]

    ((expected, _),) = gradients(model, conditioning, x)
    assert distance(gradient(lambda attend, *a, **k: 0.5 * attend(*a, **k)), expected) > 0.01
    assert distance(gradient(lambda attend, *a, **k: attend(*a, **k).detach()), expected) < 1e-6


def test_a_replaced_cross_attention_is_still_read():
    model, conditioning = tiny_model("SD15"), bound(tiny_clip("SD15"))
    patched, calls = model.clone(), []

    def replacement(q, k, v, options):
        calls.append(options["block"])
        return comfy.ldm.modules.attention.attention_pytorch(q, k, v, options["n_heads"])

    patched.set_model_attn2_replace(replacement, "input", 7)
    (actual, _), (expected, _) = (
        gradients(m, conditioning, [latent(m)])[0] for m in (patched, model)
    )
    assert calls == [("input", 7)]
    assert distance(actual, expected) < 1e-5


def test_a_skipped_layer_is_an_error():
    model = tiny_model("SD3").clone()
    model.set_model_patch_replace(lambda args, _: args, "dit", "double_block", 1)
    with pytest.raises(BindingError, match=r"could not read the attention of block\.1"):
        gradients(model, bound(tiny_clip("SD3")), [latent(model)])


def test_a_patch_with_inference_weights_of_its_own_is_named():
    model = tiny_model("SD15").clone()
    with torch.inference_mode():
        gain = torch.ones(1)
    model.set_model_input_block_patch(lambda h, _: h * gain)
    with pytest.raises(BindingError, match="another node's model patch"):
        gradients(model, bound(tiny_clip("SD15")), [latent(model)])
