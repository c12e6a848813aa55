"""A subject's LoRA on every family's tiny model, against the stock LoRA loader."""

import re
from functools import partial
from unittest import mock

import pytest
import torch
from hosted import distance, latent, plain, stock
from loras import ONE, arguments, bound, half, lora_for, model_layers, with_stock_loader
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.host.lora.files import LoraFile
from semantic_binding.binding.host.lora.positions import Positions
from semantic_binding.binding.host.sampling.run import _as_if_hooked
from semantic_binding.binding.host.text.conditioning import KEY
from semantic_binding.binding.methods.subjects import Option
from test_regions import BOXES, PROMPT, SUBJECTS
from test_structure import structured
from tiny import FAMILIES, TINY, UNETS, tiny_clip, tiny_model


def assert_stock(actual, expected, without):
    assert distance(actual, expected) < min(1e-4, distance(without, expected) / 50)


@pytest.mark.parametrize("layout", ["kohya", "diffusers"])
@pytest.mark.parametrize("family", TINY)
def test_ones_are_the_stock_loader_and_zeros_are_no_lora(family, layout):
    # Anima runs its adapter before sampling.
    file = lora_for(family, layout, only=lambda name: "llm_adapter" not in name)
    ones, zeros = (
        stock(arguments(family, [Option("cube", file, 0.7, torch.full((9, 9), value))]))
        for value in (1.0, 0.0)
    )
    assert torch.equal(zeros, stock(arguments(family, [])))
    assert_stock(ones, stock(with_stock_loader(family, file, 0.7)), zeros)


@pytest.mark.parametrize("family", ["SDXL", "ZImage"])
@pytest.mark.parametrize("edits", [ONE, f"{ONE}\n[place] cube: left"])
def test_one_subjects_loras_count_everywhere_beside_an_ordinary_one(family, edits, shown):
    first, second = lora_for(family), lora_for(family, "diffusers", 1)
    expected = with_stock_loader(family, [first, second, first], edits=edits)
    given = with_stock_loader(
        family, first, edits=edits, options=[Option("1", first), Option("", second)]
    )
    assert_stock(stock(given), stock(expected), stock(arguments(family, [], edits)))
    assert "lora1.safetensors, for 1. cube, acted in the whole picture." in shown[0]


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("family", UNETS)
def test_in_a_unet_each_region_has_all_of_its_lora(family, patched):
    """So one LoRA for both subjects is the stock loader, but for what has no positions."""
    file = lora_for(family, only=lambda name: "emb" not in name, text=family != "SDXL")
    model = tiny_model(family).clone()
    if patched:
        model.set_model_attn2_patch(lambda x, k, v, _: (x, k, v))
    options = [Option("cube", file), Option("ball", file)]
    actual = stock(arguments(family, [], model=model, positive=bound(family, options, strength=0)))
    expected = stock(with_stock_loader(family, file, edits=""))
    assert_stock(actual, expected, stock(arguments(family, [], "")))


def test_a_patch_of_the_text_keeps_its_effect_in_a_loras_region():
    faint = [Option(name, lora_for("SD15"), 1e-6) for name in ("cube", "ball")]
    model = tiny_model("SD15").clone()
    model.set_model_attn2_patch(lambda x, k, v, _: (x, k, 2 * v))
    actual, expected = (stock(arguments("SD15", o, model=model, cfg=1.0)) for o in (faint, []))
    assert_stock(actual, expected, stock(arguments("SD15", [], cfg=1.0)))


def layer_inputs(family, given, change):
    """What each layer gets, in a network whose attention mixes nothing."""
    model, seen = tiny_model(family).clone(), {}

    def unmixed(_, q, *args, skip_reshape=False, skip_output_reshape=False, **more):
        return q.transpose(1, 2).flatten(2) if skip_reshape and not skip_output_reshape else q

    def changed(apply, call):
        x, c = call["input"].clone(), call["c"] | {"c_crossattn": call["c"]["c_crossattn"].clone()}
        change(x, c["c_crossattn"])
        return apply(x, call["timestep"], **c)

    model.model_options["transformer_options"]["optimized_attention_override"] = unmixed
    model.set_model_unet_function_wrapper(changed)
    # With these, the host runs the text's layers in each call, as it does under a subject's LoRA.
    model.model_options["transformer_options"]["qwen_image21_cache"] = {"device": "off"}
    later = partial(_as_if_hooked, model.model.extra_conds)
    hooks = [
        layer.register_forward_pre_hook(lambda _, x, name=name: seen.update({name: x[0].clone()}))
        for name, layer in model.model.diffusion_model.named_modules()
        if hasattr(layer, "in_features")
    ]
    options = model.model_options["transformer_options"]
    hooks += [  # Flux.3 gives these no options
        block.register_forward_pre_hook(lambda _, x: (*x, options))
        for block in getattr(model.model.diffusion_model, "txt_mode_blocks", ())
    ]
    try:
        with mock.patch.object(model.model, "extra_conds", later):
            stock(given | {"model": model})
    finally:
        for hook in hooks:
            hook.remove()
    return seen


@pytest.mark.parametrize(
    ("family", "references"),
    [
        (family, False)
        for family in TINY
        if "channel_mult" not in TINY[family][1] and family != "HiDream"
    ]
    + [(family, True) for family in ("Flux", "Flux2", "QwenImage")],
)
def test_a_layer_gets_the_lora_where_its_input_comes_from_the_mask_or_the_words(
    family, references, monkeypatch
):
    """Text and picture have equal lengths for Flux here, and for Z-Image once they are padded."""
    size = {"Flux": (32, 32), "ZImage": (8, 12)}.get(family, (12, 16))
    used, weights = {}, Positions.__call__

    def recording(self, layer, shape, loras):
        used[layer] = weights(self, layer, shape, loras)[..., 0].expand(shape)
        return weights(self, layer, shape, loras)

    monkeypatch.setattr(Positions, "__call__", recording)
    options = [Option("cube", lora_for(family, text=False), 1.0, half(size))]
    given = arguments(family, options, size=size, cfg=1.0)
    unbound = arguments(family, [], ONE, size=size, cfg=1.0)
    for each in (given, unbound) if references else ():
        each["positive"][0][1]["reference_latents"] = [latent(given["model"], size=(4, 6))]
    stock(given)
    ((tensor, extra),) = given["positive"]
    ((_, prepared),) = extra[KEY][0].prepared.values()
    from_end = tensor.shape[1] * (family in ("Flux2", "Klein"))

    def change(x, text):
        x[..., : size[1] // 2] += 1
        text[:, [at - from_end for at in prepared.cast.members[0].words]] *= -1

    before, after = (layer_inputs(family, unbound, how) for how in (lambda *_: None, change))
    reached = {name: (before[name] != after[name]).any(-1) for name in used if name in before}
    # Ideogram drops the first's result for the text. PixelDiT runs the others in pieces.
    for name in ("input_proj", "pixel_blocks.0.mlp.fc1", "pixel_blocks.0.mlp.fc2"):
        reached.pop(name, None)
    assert sum(found.any() for found in reached.values()) > len(used) / 3
    assert [name for name, found in reached.items() if not found.equal(used[name] > 0.5)] == []


def test_a_unets_layers_get_the_mask_on_their_own_grids(monkeypatch):
    used, weights = {}, Positions.__call__

    def recording(self, layer, shape, loras):
        return used.setdefault(layer, weights(self, layer, shape, loras))

    monkeypatch.setattr(Positions, "__call__", recording)
    options = [Option("cube", lora_for("SD15"), 1.0, half((21, 32)))]
    stock(arguments("SD15", options, size=(21, 32), cfg=1.0))
    widths = {21 * 32: 32, 11 * 16: 16, 6 * 8: 8, 3 * 4: 4}
    assert len(used) == len(model_layers("SD15", "kohya"))
    for name, found in used.items():
        found = found[0, ..., 0].flatten().round()
        if "emb" in name:
            assert not found.any()
        elif re.search("attn2.to_[kv]", name):
            assert found.nonzero().flatten().tolist() == [1, 2, 3]
        else:
            width = widths[len(found)]
            assert found.equal(half((len(found) // width, width)).flatten()), name


@pytest.mark.parametrize("family", ["SD15", "SD3", "ZImage"])
def test_the_text_encoders_part_changes_its_subjects_words_alone(family):
    file = lora_for(family, "diffusers")
    ((tensor, extra),), ((before, was),) = (bound(family, o) for o in ([Option("ball", file)], []))
    ((loaded, _),) = with_stock_loader(family, file)["positive"]
    ((_, prepared),) = extra[KEY][0].prepared.values()
    words = [*prepared.cast.members[1].words]
    assert (tensor != before).any(-1)[0].nonzero().flatten().tolist() == words
    torch.testing.assert_close(tensor[:, words], loaded[:, words])
    torch.testing.assert_close(extra["pooled_output"], was["pooled_output"])
    assert bound(family, [Option("ball", file)], annotate=[[before, {}]])[0][0].equal(tensor)


def test_a_text_encoders_part_is_refused_where_it_cannot_be_placed():
    options, edits = [Option("ball", lora_for("SD15"), 3.0)], f"[a red cube]\n{SUBJECTS}"
    with pytest.raises(BindingError, match="does not encode the prompt as the conditioning"):
        structured("SD15", "values", conditioning=bound("SD15", options, edits))
    with pytest.raises(BindingError, match="Disconnect `conditioning`"):
        bound("SD15", options, annotate=plain(tiny_clip("SD15"), f"{PROMPT}, and more words"))


def other_kind(kind, family):
    generator, tensors = torch.Generator().manual_seed(0), {}

    def random(*shape):
        return torch.randn(shape, generator=generator)

    for name, (rows, columns, *kernel) in model_layers(family, "diffusers").items():
        flat = columns * torch.Size(kernel).numel()
        parts = {"alpha": torch.tensor(torch.inf if kind == "full lokr" else 1.0)}
        if kind == "loha":
            for side in "12":
                parts[f"hada_w{side}_a"] = 0.3 * random(rows, 2)
                parts[f"hada_w{side}_b"] = random(2, flat) * flat**-0.25
        elif kind == "tucker" and kernel:
            parts["lora_down.weight"] = random(2, columns, 1, 1) * flat**-0.5
            parts |= {
                "lora_mid.weight": random(2, 2, *kernel),
                "lora_up.weight": 0.1 * random(rows, 2, 1, 1),
            }
        elif kind == "full lokr":
            parts["lokr_w2"] = random(rows // 2, columns // 2, *kernel) * flat**-0.5
        elif kind == "lokr":
            parts |= {
                "lokr_w2_a": random(rows // 2, 2),
                "lokr_w2_b": random(2, flat // 2) * flat**-0.5,
            }
        else:
            continue
        parts |= {"lokr_w1": 0.1 * random(2, 2)} if "lokr" in kind else {}
        if not (kind == "lokr" and kernel):  # which the host itself cannot merge
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return LoraFile(kind, tensors)


@pytest.mark.parametrize(
    ("kind", "family"),
    [(kind, family) for kind in ("loha", "lokr", "full lokr") for family in ("SD15", "Flux")]
    + [("tucker", "SD15")],
)
def test_the_other_kinds_equal_the_stock_loader(kind, family):
    file = other_kind(kind, family)
    actual = stock(arguments(family, [Option("cube", file, 0.8)], ONE))
    expected = stock(with_stock_loader(family, file, 0.8, ONE))
    assert_stock(actual, expected, stock(arguments(family, [], ONE)))


@pytest.mark.parametrize(
    ("ending", "shape", "named"),
    [
        ("dora_scale", (32, 1), "a DoRA"),
        ("oft_blocks", (4, 8, 8), "an OFT"),
        ("diff", (32, 32), "whole weights"),
    ],
)
def test_a_kind_that_does_not_only_add_is_refused_by_name(ending, shape, named):
    name = "lora_unet_input_blocks_1_1_transformer_blocks_0_attn1_to_q"
    tensors = lora_for("SD15").tensors | {f"{name}.{ending}": torch.ones(shape)}
    with pytest.raises(BindingError, match=f"odd.safetensors is .*{named}.* cannot be kept"):
        stock(arguments("SD15", [Option("cube", LoraFile("odd.safetensors", tensors))]))


@pytest.mark.parametrize(
    ("made_for", "family"),
    [
        ("SD15", "SDXL"),
        ("SDXL", "Flux"),
        ("Flux", "Flux2"),
        ("QwenImage", "ZImage"),
        ("loha", "SDXL"),
    ],
)
def test_a_file_for_another_model_is_refused(made_for, family):
    file = lora_for(made_for) if made_for in FAMILIES else other_kind(made_for, "SD15")
    with pytest.raises(BindingError, match=f"{file.name} is a LoRA for another model.*{family}"):
        stock(arguments(family, [Option("cube", file)]))


def test_the_report_says_what_was_left_out(shown):
    spare = {"lora_unet_gone.lora_up.weight": torch.ones(2, 2)}
    options = [
        Option("cube", LoraFile("a", lora_for("SD15").tensors | spare)),
        Option("ball", lora_for("SD15", only=lambda name: name.startswith("lora_te"))),
    ]
    stock(arguments("SD15", options, BOXES, steps=5))
    layers = model_layers("SD15", "kohya")
    assert shown[0].splitlines()[-2:] == [
        "a, for 1. cube, acted in its region. It waited for 1 step, while the figures found their "
        f"places. {sum('emb' in name for name in layers)} of its {len(layers)} layers cannot be "
        "kept to a region, and were left out. Tensors of the file that match nothing here: 1.",
        "lora0.safetensors, for 2. ball, changes only the text encoder.",
    ]
