"""Binding a conditioning that another node has encoded."""

from functools import partial
from importlib import import_module
from types import SimpleNamespace

import nodes
import pytest
import torch
from comfy_extras import nodes_qwen
from comfy_extras.nodes_clip_sdxl import CLIPTextEncodeSDXL
from comfy_extras.nodes_qwen import TextEncodeQwenImageEdit, TextEncodeQwenImageEditPlus
from hosted import bound, distance, gradients, inputs, latent, plain, stock
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.host.text.conditioning import KEY
from semantic_binding.nodes.prompt import BindPrompt
from test_packs import part_of
from test_structure import structured
from tiny import tiny_clip, tiny_model

PROMPT = "a woman in a red dress and a man in a blue suit"
EDITS = "woman\ndress: red\nman\nsuit: blue"
STYLE = ", cinematic light, a red and blue film still"
OTHER = "two robots on the green lawn of an old wooden house near some hills"
MOSS_EDITS = ("ai-toolkit", "ai-toolkit (kv_cache off)")


def positions(conditioning):
    """Of the entities and their attributes."""
    (bindings,) = conditioning[0][1][KEY]
    targets = bindings.targets
    words = [*targets.entities, *(words for _, words in targets.attributes)]
    return [tuple(p + bindings.offset for p in word.positions) for (word,) in words]


def annotated(clip, other, prompt=PROMPT):
    conditioning = bound(clip, prompt, EDITS, other)
    assert conditioning[0][0] is other[0][0]
    return positions(conditioning)


def expected(clip, text):
    """Where the words are when this pack encodes the other node's whole text."""
    return positions(
        bound(
            clip,
            text,
            EDITS.replace(": red", ': red@"red dress"').replace(": blue", ': blue@"blue suit"'),
        )
    )


@torch.inference_mode()
def assert_regions_act(family, other, shown, prompt=PROMPT, clip=None, **more):
    positive = BindPrompt.execute(clip or tiny_clip(family), prompt, 1.0, "", other).args[0]
    arguments = inputs(family, (8, 8), steps=2, cfg=1.0, **more)
    with_regions, without = (stock(arguments | {"positive": c}) for c in (positive, other))
    assert distance(with_regions, without) > 1e-4
    assert "Regions acted" in shown[-1]


@pytest.mark.parametrize("node", ["edit", "edit plus", "2.1", *MOSS_EDITS])
@torch.inference_mode()
def test_edit_encoders_with_images(node, shown, monkeypatch):
    family = {"2.1": "QwenImage21", **dict.fromkeys(MOSS_EDITS, "MOSS")}.get(node, "QwenImage")
    clip, image = tiny_clip(family), torch.rand(1, 64, 96, 3, generator=torch.manual_seed(0))
    monkeypatch.setattr("comfy.utils.common_upscale", lambda x, *_: x)  # no need for a megapixel
    if node == "edit":
        other = TextEncodeQwenImageEdit.execute(clip, PROMPT, image=image).args[0]
    elif node == "edit plus":
        other = TextEncodeQwenImageEditPlus.execute(clip, PROMPT, None, image, 1 - image).args[0]
    else:
        vae = SimpleNamespace(encode=lambda _: latent(tiny_model(family), size=(4, 6)))
        images = {"image_1": image, "image_2": 1 - image}
        if node == "2.1":
            other = nodes_qwen.TextEncodeQwenImage21.execute(clip, PROMPT, "", vae, 0, images)[0]
        else:
            edit = import_module("comfy_extras.nodes_moss_image").TextEncodeMOSSImageEdit
            other = edit.execute(clip, PROMPT, node, images, vae, 0.5)[0]
    own = bound(clip, PROMPT, EDITS)
    shift = other[0][0].shape[1] - own[0][0].shape[1]  # the images come before the text
    assert shift > 0
    assert annotated(clip, other) == [(at + shift,) for (at,) in positions(own)]
    assert_regions_act(family, other, shown)
    with pytest.raises(BindingError, match="does not hold the words"):
        bound(clip, OTHER, "robots", other)


@pytest.mark.parametrize(
    ("g", "l"), [(PROMPT, OTHER), (OTHER, PROMPT), (PROMPT + STYLE, "cat " * 90)]
)
@torch.inference_mode()
def test_sdxl_with_two_texts(g, l, shown):  # noqa: E741
    clip = tiny_clip("SDXL")
    other = CLIPTextEncodeSDXL.execute(clip, 64, 64, 0, 0, 64, 64, g, l).args[0]
    assert annotated(clip, other) == expected(clip, PROMPT)
    assert_regions_act("SDXL", other, shown)


@pytest.mark.parametrize("family", ["SD15", "SDXL", "SD3", "Flux", "ZImage", "Klein", "Anima"])
@pytest.mark.parametrize("case", ["appended", "long appended", "tags"])
def test_appended_text_and_stripped_tags(family, case):
    clip, prompt, text = tiny_clip(family), PROMPT, PROMPT + STYLE * (12 if "long" in case else 1)
    if case == "tags":
        prompt, text = f"<lora:ink:0.8> {PROMPT}".replace("and", "<lora:x:1> and"), PROMPT
    assert annotated(clip, plain(clip, text), prompt) == expected(clip, text)
    with pytest.raises(BindingError, match="does not hold the words"):
        annotated(clip, plain(clip, OTHER + STYLE), prompt)


@pytest.mark.parametrize("family", ["Flux", "ZImage", "Lumina", "Anima"])
def test_a_system_prompt_in_front(family):
    clip, text = tiny_clip(family), f"You are an assistant. <Prompt Start> {PROMPT}"
    assert annotated(clip, plain(clip, text)) == expected(clip, text)


@pytest.mark.parametrize("style", ["", STYLE])
def test_break_chunks(style, shown):
    clip, prompt = tiny_clip("SDXL"), PROMPT.replace("and", "BREAK")
    first, second = (plain(clip, text) for text in (prompt + style).split("BREAK"))
    (other,) = nodes.ConditioningConcat().concat(first, second)
    assert annotated(clip, other, prompt) == [(2,), (6,), (79,), (83,), (5,), (82,)]
    assert_regions_act("SDXL", other, shown, prompt)


@torch.inference_mode()
def test_break_between_chinese_characters_starts_a_chunk():
    prompt = "穿红裙的女人BREAK穿蓝西装的男人"
    ((tensor, _),) = BindPrompt.execute(tiny_clip("SD15"), prompt, 1.0, "").args[0]
    assert torch.equal(tensor[:, 77:], plain(tiny_clip("SD15"), "穿蓝西装的男人")[0][0])


def test_two_prompts_in_one_text_are_both_kept():
    clip = tiny_clip("Flux")
    first = bound(clip, PROMPT, EDITS, plain(clip, f"{PROMPT}. {OTHER}"))
    both = bound(clip, PROMPT, "man", bound(clip, OTHER, "robots", first))
    assert [(b.spec.prompt, len(b.targets.entities)) for b in both[0][1][KEY]] == [
        (OTHER, 1),
        (PROMPT, 1),
    ]


@pytest.mark.parametrize("family", ["SDXL", "Anima"])
def test_structure_diffusion_takes_a_recognised_prompt(family):
    clip, phrases = tiny_clip(family), "[a blue suit]"
    other, whole = plain(clip, PROMPT + STYLE), bound(clip, PROMPT + STYLE, phrases)
    actual, wanted = (
        stock(inputs(family, (8, 8), steps=1) | structured(family, "conjunction", conditioning=c))
        for c in (bound(clip, PROMPT, phrases, other), whole)
    )
    assert (
        distance(actual, wanted)
        < 1e-5
        < distance(actual, stock(inputs(family, (8, 8), steps=1, positive=other)))
    )


def _twice(encoder, chunks):
    """NegPip's design: every token as a key and then as a value, negated if its weight is."""
    keys, *rest = type(encoder).encode_token_weights(
        encoder, [[(t, abs(w)) for t, w in c] for c in chunks]
    )
    signs = torch.tensor([weight for chunk in chunks for _, weight in chunk]).sign()
    return torch.stack([keys, keys * signs[:, None]], 2).flatten(1, 2), *rest


@pytest.fixture(params=["of the same design", "of ComfyUI-ppm"])
def negpip(request):
    """SDXL's model and CLIP with NegPip."""
    encode, patch = _twice, lambda q, k, v, _: (q, k[:, ::2], v[:, 1::2])
    if "ppm" in request.param:
        module = part_of("ComfyUI-ppm", "src.negpip.unet_negpip")
        encode, patch = module.encode_token_weights_negpip, module.sdxl_attn2_negpip
    model, clip = tiny_model("SDXL").clone(), tiny_clip("SDXL").clone()
    model.set_model_attn2_patch(patch)
    for name in ("clip_l", "clip_g"):
        own = partial(encode, getattr(clip.cond_stage_model, name))
        clip.patcher.add_object_patch(f"{name}.encode_token_weights", own)
    return model, clip


@pytest.mark.parametrize("method", ["regions", "annotated regions", "values", "conjunction"])
@torch.inference_mode()
def test_negpip_with_no_negative_weight_changes_nothing(negpip, method):
    def sample(model, clip):
        if "regions" in method:
            other = plain(clip, PROMPT + STYLE) if "annotated" in method else None
            positive = BindPrompt.execute(clip, PROMPT, 1.0, "", other).args[0]
        else:
            positive = structured("SDXL", method, model=model, clip=clip)["positive"]
        changes = {"model": model, "positive": positive, "negative": plain(clip, "cat " * 80)}
        return stock(arguments | changes)

    arguments = inputs("SDXL", (8, 8), steps=2)
    assert distance(sample(*negpip), sample(tiny_model("SDXL"), tiny_clip("SDXL"))) < 1e-4


def test_negpip_with_a_negative_weight(negpip, shown):
    (model, clip), prompt = negpip, f"{PROMPT}, (fog:-1)"
    assert_regions_act("SDXL", plain(clip, prompt), shown, prompt, clip, model=model)
    conditioning, x = bound(clip, prompt, EDITS), latent(model, size=(8, 8))
    assert positions(conditioning)[0] == (4, 5)
    ((gradient, _),) = gradients(model, conditioning, [x])
    move = 0.01 * gradient / gradient.norm()
    (_, above), (_, below) = gradients(model, conditioning, [x + move, x - move])
    assert float((above - below).sum() / 2) == pytest.approx(
        float((gradient * move).sum()), rel=0.02
    )
