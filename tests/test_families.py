"""The further families. Where their text and picture lie is found by disturbing the inputs."""

import comfy.supported_models
import node_helpers
import pytest
import torch
from hosted import (
    bound,
    distance,
    during_sampling,
    gradients,
    inputs,
    latent,
    plain,
    reading_pass,
    stock,
)
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.guidance.maps import split_heads
from semantic_binding.binding.host.attention import taps
from semantic_binding.binding.host.autograd.gradient import GradientPass
from semantic_binding.binding.host.models import architecture_of, contexts
from semantic_binding.binding.host.sampling.joining import model_with
from semantic_binding.binding.host.sampling.method import Method, Request
from semantic_binding.binding.host.text.conditioning import KEY
from semantic_binding.binding.methods.inspection import inspect
from semantic_binding.lab import random_models
from semantic_binding.nodes.prompt import BindPrompt
from test_structure import structured
from tiny import MORE, TINY, build, tiny_clip, tiny_model

PROMPT = "a woman in a red dress and a man in a blue suit"
EDITING = ("ZImage", "LongCat", "MageFlow", "OmniGen", "Boogu", "JoyImage", "QwenImage21", "Flux3")
EDITING += ("MOSS", "Ideogram", "Ideogram46")
CASES = [
    *(pytest.param(family, False, id=family) for family in MORE),
    *(pytest.param(family, True, id=f"{family} with references") for family in EDITING),
]


def referring(family, conditioning, has_references=True):
    model = tiny_model(family)
    if not has_references:
        return conditioning
    if family == "ZImage" and "ref_latents" not in model.model.memory_usage_factor_conds:
        pytest.skip("this host's Z-Image takes no references")
    more = {"reference_latents": [latent(model, size=size, seed=3) for size in ((6, 10), (4, 2))]}
    more |= {"image_slots": [1, 2]} if family == "QwenImage21" else {}
    if family == "ZImage":  # as Text Encode Z-Image Omni: a text before each, and one after all
        texts = [plain(tiny_clip(family), "cat " * n)[0][0] for n in (1, 40, 2)]
        more["reference_latents_text_embeds"] = texts
    return node_helpers.conditioning_set_values(conditioning, more)


def first_map(model, conditioning, x):
    def use(guider, options):
        first = architecture_of(model).sites[0].block
        cond = guider.conds["positive"][0]
        return reading_pass(guider, first).attention(cond, x, torch.tensor([0.8]), options)[0]

    return during_sampling(model, conditioning, x, use)


def positions_of(conditioning):
    return conditioning[0][1][KEY][0].targets.entities[0][0].positions


@pytest.mark.parametrize(("family", "has_references"), CASES)
def test_the_maps_are_those_of_the_right_corner_and_word(family, has_references):
    model = tiny_model(family)
    x = latent(
        model, size=(32, 20) if family == "Cosmos" else (31, 19)
    )  # older hosts do not pad it
    conditioning = referring(family, bound(tiny_clip(family), PROMPT, "man"), has_references)
    before, changed = first_map(model, conditioning, x), x.clone()
    changed[..., -8:, :8] *= -1
    change = (first_map(model, conditioning, changed) - before).abs().sum(-1)
    rows, columns = change.shape
    assert rows > columns
    corner, rest = change[-rows // 5 :, : columns // 3], change[: rows // 2, columns // 2 :]
    assert corner.mean() > 2 * rest.mean()

    ((tensor, extra),), at = conditioning, positions_of(conditioning)
    tensor, extra, length = tensor.clone(), dict(extra), tensor.shape[1]
    if family == "Anima":
        extra["t5xxl_weights"] = extra["t5xxl_weights"].index_fill(0, torch.tensor(at), -1)
    else:
        tensor[:, [p for p in at if p < length]] *= -1
    if family == "HiDream":
        extra["conditioning_llama3"] = extra["conditioning_llama3"].clone()
        extra["conditioning_llama3"][:, :, at[1] - length] *= -1
    after = first_map(model, [[tensor, extra]], x)
    change = ((after - before).abs() / (after + before + 1e-12)).mean((0, 1))
    assert sorted(change.topk(len(at)).indices.tolist()) == list(at)


@pytest.mark.parametrize(("family", "has_references"), CASES)
@torch.inference_mode()
def test_regions_equal_a_dense_mask(family, has_references, monkeypatch, shown):
    clip, errors, joint = tiny_clip(family), [], taps.joint

    def checked(a, *rest):
        out, (text, image) = joint(a, *rest), (a.layout.text, a.layout.image)
        logits = a.q @ a.k.mT / a.q.shape[-1] ** 0.5 + (0 if a.mask is None else a.mask)
        if a.bias is not None:
            logits[:, :, image, text] += a.bias.dense()
            if not a.layout.is_causal:
                logits[:, :, text, image] += a.bias.dense().mT
        errors.append(distance(split_heads(out, a.q.shape[-1]), logits.softmax(-1) @ a.v))
        return out

    def sample(strength):
        positive = BindPrompt.execute(clip, PROMPT, strength, "").args[0]
        positive = referring(family, positive, has_references)
        negative = referring(family, plain(clip, "blurry"), has_references)
        return stock(inputs(family, (10, 14), steps=2, positive=positive, negative=negative))

    monkeypatch.setattr(taps, "joint", checked)
    without, faint, full = map(sample, (0.0, 1e-6, 1.0))
    assert distance(faint, without) < 1e-5 < distance(full, without) / 10
    assert "Regions acted" in shown[-1]
    assert max(errors, default=0) < 1e-4
    assert errors or architecture_of(tiny_model(family)).is_cross


@pytest.mark.parametrize(("family", "has_references"), CASES)
def test_gradient_equals_finite_differences(family, has_references):
    model, conditioning = tiny_model(family), bound(tiny_clip(family))
    conditioning, x = referring(family, conditioning, has_references), latent(model, size=(8, 12))
    ((gradient, _),) = gradients(model, conditioning, [x])
    assert distance(gradients(model, conditioning, [x], frugal=True)[0][0], gradient) < 1e-4
    noise = latent(model, size=(8, 12), seed=1)
    move = 0.01 * (gradient / gradient.norm() + noise / noise.norm())
    (_, above), (_, below) = gradients(model, conditioning, [x + move, x - move])
    expected = float((gradient * move).sum())
    assert float((above - below).sum() / 2) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("family", TINY)
def test_the_gradient_pass_sees_the_attention_that_sampling_does(family):
    """Finite differences cannot tell if a layer is computed wrongly both times."""
    model, sigma, seen = tiny_model(family), torch.tensor([0.8]), []
    x = latent(model, size=(8, 12))

    def note(attention):
        seen.append(attention.detach())
        return [0 * attention.sum((1, 2, 3))] * 2

    def use(guider, options):
        reading, cond = reading_pass(guider), guider.conds["positive"][0]
        GradientPass(reading).gradient(cond, note, x, sigma, options)
        return reading.attention(cond, x, sigma, options)

    expected = during_sampling(model, bound(tiny_clip(family)), x, use)
    assert distance(seen[0], expected) < 1e-3


@pytest.mark.parametrize("family", ["Anima", "Lens", "QwenImage21"])
@torch.inference_mode()
def test_regions_in_half_precision(family):
    positive = BindPrompt.execute(tiny_clip(family), PROMPT, 1.0, "").args[0]
    positive = referring(family, positive, family in EDITING)
    arguments = inputs(family, (8, 8), steps=1, cfg=1.0, positive=positive)
    half = stock(arguments | {"model": build(family, dtype=torch.float16)})
    assert distance(half, stock(arguments)) < 0.01


@pytest.mark.parametrize("family", ["Anima", "Cosmos"])
@torch.inference_mode()
def test_a_site_projects_another_text_as_it_does_its_own(family):
    model, clip, errors = tiny_model(family), tiny_clip(family), []
    conditioning = plain(clip, "a (red:1.3) cube")

    class Compare(Request, Method, taps.Tap):
        order = 0

        def start(self, run):
            (self.text,) = contexts(run.patcher, run.architecture, conditioning)
            self.changes = run.architecture.sites
            return [self]

        def taps(self, _):
            return [self]

        def change(self, a):
            errors.append(distance(a.projected(self.text, "to_k"), a.k))
            errors.append(distance(a.projected(self.text, "to_v"), a.v))
            return a

    changes = {"model": model_with(model, Compare()), "positive": conditioning}
    stock(inputs(family, (4, 4), steps=1, cfg=1.0, **changes))
    assert len(errors) == 8
    assert max(errors) < 1e-5


def test_kandinsky_refuses_structure_diffusion():
    with pytest.raises(BindingError, match="Kandinsky 5 rewrites its text at every step"):
        structured("Kandinsky", "auto")


@pytest.mark.parametrize("family", MORE)
@torch.inference_mode()
def test_inspect_reads_every_entity(family):
    model = tiny_model(family)
    (readings,), _ = inspect(model, bound(tiny_clip(family)), latent(model, size=(8, 12)))
    assert len(readings) >= 2
    assert all(r.heat.shape == (8, 12) and r.heat.std() > 0 for r in readings)


@pytest.mark.parametrize("family", [f for f in MORE if f not in ("Refiner", "Pix2Pix")])
@pytest.mark.parametrize("word", ["user", "image", "crimson", "café", "猫"])
def test_a_words_positions_are_where_the_encoder_has_it(family, word):
    """A language model first feels a word at its first token. T5 looks both ways."""
    clip, prompt = tiny_clip(family), f'a (red:1.2) "hat" \\(x\\),\n{word} on a mat'
    key, (tokens,) = next(
        (key, chunks)
        for key, chunks in reversed(clip.tokenize(prompt).items())
        if isinstance(chunks, list) and key != "l"
    )
    if word == "猫" and "t5" in key:
        pytest.skip("T5 has no token for it")
    if key == "llama" and not word.isascii() and not hasattr(comfy.supported_models, "Krea2"):
        pytest.skip("an old host's Llama tokenizer does not read UTF-8 under transformers 5")
    conditioning = bound(clip, prompt, word)
    ((tensor, extra),), at = conditioning, positions_of(conditioning)
    assert torch.equal(tensor, plain(clip, prompt)[0][0])
    if "t5" in key:
        tokenizer = getattr(clip.tokenizer, getattr(clip.tokenizer, "clip", key)).tokenizer
        assert getattr(tokenizer, "tokenizer", tokenizer).decode([tokens[p][0] for p in at]) == word
        return
    ((other, beside),) = plain(clip, prompt.replace(word, "zebra"))
    if family == "HiDream":
        at = [p - tensor.shape[1] for p in at if p >= tensor.shape[1]]
        tensor, other = (x["conditioning_llama3"][:, -1] for x in (extra, beside))
    length = min(other.shape[1], tensor.shape[1])
    differs = (other[0, :length] - tensor[0, :length]).abs().amax(1) > 1e-3
    assert int(differs.nonzero()[0]) in at[:2]


@pytest.mark.parametrize("family", ["Anima", "AuraFlow", "Lumina", "LongCat", "OmniGen", "Lens"])
def test_pasted_text_keeps_its_words(family):
    prompt = "\ufeffa\u00a0“red”\u200b cube…\r\n\t🐱 \uff42\uff4c\uff55\uff45 ﬁsh™ {ball} "
    (bindings,) = bound(tiny_clip(family), prompt, "cube: red\nball")[0][1][KEY]
    (cube,), (ball,) = bindings.targets.entities
    ((_, (red,)),) = bindings.targets.attributes
    assert max(red.positions) < min(cube.positions) < min(ball.positions)


@pytest.mark.parametrize("family", ["LongCat", "PixelDiT", "Lens", "HiDream"])
def test_words_past_an_encoders_limit_are_reported(family):
    prompt = "a red cube, " + "cat " * 600 + "a blue ball"
    (bindings,) = bound(tiny_clip(family), prompt, "cube: red\nball: blue")[0][1][KEY]
    lost = () if family == "HiDream" else ('Skipped "ball": the text encoder has no token for it.',)
    assert bindings.notes == lost


UNSUPPORTED = {
    "PixArtSigma": {"hidden_size": 32, "depth": 1, "num_heads": 2},
    "MingImage": TINY["ZImage"][1] | {"image_model": "ming_image", "masked_pad_multiple": 32},
    "KandinskyImageSR": TINY["Kandinsky"][1],
}


def test_no_relative_of_a_supported_model_is_overlooked():
    """It would be taken for its parent, though its tokens may lie elsewhere."""
    tested = {name for name, _ in TINY.values()}
    alike = """SD21UnclipL SD21UnclipH SD_X4Upscaler LotusD SSD1B Segmind_Vega KOALA_700M KOALA_1B
    SDXL_instructpix2pix FluxSchnell CosmosI2VPredict2 PiD"""
    relatives = {
        kind.__name__
        for kind in comfy.supported_models.models
        if any(parent.__name__ in tested for parent in kind.__mro__)
    }
    assert relatives - tested - UNSUPPORTED.keys() - set(alike.split()) == set()


@pytest.mark.parametrize("name", UNSUPPORTED)
@torch.inference_mode()
def test_an_unsupported_model_is_named(name):
    if not hasattr(comfy.supported_models, name):
        pytest.skip(f"this host has no {name}")
    model = random_models.build(name, UNSUPPORTED[name])
    positive = BindPrompt.execute(tiny_clip("Chroma"), PROMPT, 1.0, "").args[0]
    with pytest.raises(BindingError, match=f"does not support the {name} architecture"):
        stock(inputs("Chroma", model=model, positive=positive))
