from unittest import mock

import comfy.ldm.modules.attention
import comfy.model_management
import literal
import pytest
import torch
from hosted import bound, distance, during_sampling, gradients, latent, reading_pass
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.guidance.terms import TERMS
from semantic_binding.binding.host.text.conditioning import KEY
from tiny import FAMILIES, UNETS, build, tiny_clip, tiny_model

SIGMA = 0.8
# Each family's default layers, said another way.
READS = {
    "SD15": lambda options, number, positions: positions == 5 * 4,
    "SD20": lambda options, number, positions: positions == 5 * 4,
    "SDXL": lambda options, number, positions: options["block"] in (("output", 0), ("output", 1)),
    **dict.fromkeys(["Flux", "Flux2", "Klein", "Chroma"], lambda _, number, __: number < 3),
}


def joint_layout(family, tokens):
    """The sequence's length, text and image, and the image's grid, for a latent of 19 x 13."""
    if family in ("Flux2", "Klein"):
        return (512 + 19 * 13, slice(512 - tokens, 512), slice(512, None)), (19, 13)
    if family == "ZImage":
        return (32 + 96, slice(tokens), slice(32, 32 + 70)), (10, 7)
    return (tokens + 70, slice(tokens), slice(tokens, None)), (10, 7)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradient_equals_the_full_uncut_pass(family, monkeypatch):
    model, conditioning = tiny_model(family), bound(tiny_clip(family))
    assert all(p.is_inference() for p in model.model.parameters())
    x = latent(model, batch=2, size=(19, 13))  # odd, and not square
    ((gradient, losses),) = gradients(model, conditioning, [x], SIGMA)

    ordinary = build(family).model  # the same weights, outside inference mode
    ordinary.current_patcher = None
    for module in ordinary.modules():
        if isinstance(module, torch.nn.LayerNorm):  # Flux adds its residuals in place
            module.register_forward_pre_hook(lambda _, args: args[0].clone())
    monkeypatch.setattr(comfy.model_management, "in_training", True, raising=False)
    found = during_sampling(model, conditioning, x, lambda g, _: g.conds["positive"][0])
    conds = {key: cond.cond for key, cond in found["model_conds"].items()}
    conds |= {k: v.repeat_interleave(2, 0) for k, v in conds.items() if torch.is_tensor(v)}
    conds.pop("attention_mask", None)
    layout, grid = (
        (None, (5, 4)) if family in UNETS else joint_layout(family, conditioning[0][0].shape[1])
    )
    x.requires_grad_()
    _, maps = literal.forward(
        lambda options: ordinary.apply_model(
            x, torch.full((2,), SIGMA), transformer_options=options, **conds
        ),
        READS.get(family, lambda _, number, __: number in (1, 2)),
        layout,
    )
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
    ((actual, _),) = gradients(half, conditioning, x, weights={term.name: weight for term in TERMS})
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
    patched, note = model.clone(), mock.Mock()  # a pass puts a patch's own lists back

    def replacement(q, k, v, options):
        note(options["block"])
        return comfy.ldm.modules.attention.attention_pytorch(q, k, v, options["n_heads"])

    patched.set_model_attn2_replace(replacement, "input", 7)
    (actual, _), (expected, _) = (
        gradients(m, conditioning, [latent(m)])[0] for m in (patched, model)
    )
    note.assert_called_once_with(("input", 7))
    assert distance(actual, expected) < 1e-5


def test_a_skipped_layer_is_an_error():
    model = tiny_model("SD3").clone()
    model.set_model_patch_replace(lambda args, _: args, "dit", "double_block", 1)
    with pytest.raises(BindingError, match=r"could not read the attention of block\.1"):
        gradients(model, bound(tiny_clip("SD3")), [latent(model)])


def test_an_override_whose_backward_fails_is_bypassed():
    class NoFormula(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    model, conditioning = tiny_model("Flux"), bound(tiny_clip("Flux"))
    flash = with_options(
        model, optimized_attention_override=lambda attend, *a, **k: NoFormula.apply(attend(*a, **k))
    )
    (actual, _), (expected, _) = (
        gradients(m, conditioning, [latent(m)])[0] for m in (flash, model)
    )
    assert distance(actual, expected) < 1e-5


def test_a_replacement_with_no_backward_is_refused_by_name():
    model = tiny_model("SD15").clone()
    model.set_model_attn2_replace(lambda q, k, v, options: q.detach(), "input", 4)
    with pytest.raises(BindingError, match=r"attn2 patch on \('input', 4\).*no backward"):
        gradients(model, bound(tiny_clip("SD15")), [latent(model)])


@pytest.mark.parametrize("frugal", [False, True])
def test_a_patch_with_inference_weights_of_its_own_is_differentiated(frugal):
    def with_adapter():
        """Like IPAdapter: its own projection, and attention without the options."""
        torch.manual_seed(0)
        project, picture = torch.nn.Linear(8, 64), torch.randn(1, 4, 8)
        attend = comfy.ldm.modules.attention.attention_pytorch

        def replacement(q, k, v, options):
            extra = project(picture).expand(len(q), -1, -1)
            return attend(q, k, v, options["n_heads"]) + attend(q, extra, extra, options["n_heads"])

        patched = tiny_model("SD15").clone()
        patched.set_model_attn2_replace(replacement, "input", 7)
        return patched

    with torch.inference_mode():
        loaded = with_adapter()
    conditioning, x = bound(tiny_clip("SD15")), [latent(loaded)]
    ((actual, _),) = gradients(loaded, conditioning, x, frugal=frugal)
    assert distance(actual, gradients(with_adapter(), conditioning, x)[0][0]) < 1e-5
    assert distance(actual, gradients(tiny_model("SD15"), conditioning, x)[0][0]) > 0.01


@pytest.mark.parametrize("family", FAMILIES)
def test_maps_are_not_transposed(family):
    """Change one corner of a 520 x 776 picture: an early map changes most there."""
    model, conditioning = tiny_model(family), bound(tiny_clip(family))
    scale = 2 if family in ("Flux2", "Klein") else 1
    x = latent(model, size=(97 // scale, 65 // scale))
    changed = x.clone()
    changed[..., -16 // scale :, : 16 // scale] *= -1
    first = {"SD15": "input.4", "SD20": "input.4", "SDXL": "input.4"}.get(family, "block.0")

    def use(guider, options):
        cut, cond = reading_pass(guider, first), guider.conds["positive"][0]
        return [cut.attention(cond, z, torch.tensor([SIGMA]), options)[0] for z in (x, changed)]

    before, after = during_sampling(model, conditioning, x, use)
    assert before.shape == ((48, 32) if scale == 2 else (49, 33)) + conditioning[0][0].shape[1:2]
    change = (after - before).abs().sum(-1)
    assert change[-8:, :8].mean() > 3 * change[:-12, 12:].mean()


@pytest.mark.parametrize("family", ["Flux", "QwenImage"])
def test_reference_images_are_not_taken_for_the_picture(family):
    model, x = tiny_model(family), latent(tiny_model(family))
    ((tensor, extra),) = bound(tiny_clip(family))
    referring = [[tensor, extra | {"reference_latents": [latent(model, size=(6, 10), seed=3)]}]]
    ((gradient, _),) = gradients(model, referring, [x])
    move = 0.01 * gradient / gradient.norm()
    (_, above), (_, below) = gradients(model, referring, [x + move, x - move])
    assert float((above - below).sum() / 2) == pytest.approx(
        float((gradient * move).sum()), rel=0.02
    )
