"""StructureDiffusion against a literal version, which encodes each phrase's text by itself."""

from functools import partial

import comfy.ldm.modules.attention
import nodes
import pytest
import torch
from hosted import applied, bound, distance, gradients, guided, inputs, latent, plain, stock
from safetensors.torch import save_file
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.extract import extract
from semantic_binding.binding.guidance.structure import is_conjunction
from semantic_binding.binding.host.models import architecture_of
from semantic_binding.nodes.structure import StructureDiffusion
from tiny import UNETS, WIDTH, tiny_clip, tiny_model

PROMPT = "a red cube and a blue ball on sand"
EDITS = "cube: red\nball: blue\n[a red cube]\n[a blue ball]\n[a blue ball on sand]"
PHRASES = [("a blue ball on sand", 5, 5), ("a red cube", 1, 3), ("a blue ball", 5, 3)]
MODES = ["values", "conjunction"]
attention = comfy.ldm.modules.attention.attention_pytorch


@torch.inference_mode()
def structured(family, mode, strength=1.0, model=None, clip=None, conditioning=None):
    clip = clip or tiny_clip(family)
    conditioning = conditioning or bound(clip, PROMPT, EDITS)
    out = StructureDiffusion.execute(
        model or tiny_model(family), clip, conditioning, mode, strength
    )
    return {"model": out.args[0], "positive": out.args[1]}


@torch.inference_mode()
def literal(family, mode, clip=None, prompt=PROMPT, phrases=PHRASES, extra=0.0):
    """Eq. 3 to 6 with k + 1 attentions, on each row whose context starts as the prompt's."""
    clip, model = clip or tiny_clip(family), tiny_model(family).clone()
    conditioning = plain(clip, prompt)
    full = conditioning[0][0][0]
    sequences, every = [full], full.clone()
    for text, start, count in phrases:
        sequences.append(full.clone())
        for sequence in (sequences[-1], every):
            sequence[start : start + count] = plain(clip, text)[0][0][0, 1 : count + 1]

    def replacement(layer):
        def attend(q, k, v, options):
            out = attention(q, k, v, layer.heads)
            for row in range(len(q)):
                positive = options["cond_or_uncond"][row * len(options["uuids"]) // len(q)] == 0
                if positive and torch.allclose(k[row, : len(full)], layer.to_k(full), atol=1e-4):
                    pairs = [(full, s) if mode == "values" else (s, every) for s in sequences]
                    out[row] = sum(
                        attention(
                            q[row][None], layer.to_k(a)[None], layer.to_v(b)[None], layer.heads
                        )
                        for a, b in pairs
                    ) / len(pairs)
            return out + extra * q

        return attend

    for site in architecture_of(model).sites:
        model.set_model_attn2_replace(replacement(site.module), site.stage, site.index, site.depth)
    return {"model": model, "positive": conditioning}


def assert_same(arguments, actual, expected):
    wanted = stock(arguments | expected)
    assert distance(stock(arguments | actual), wanted) < 1e-4
    assert distance(stock(arguments | {"positive": expected["positive"]}), wanted) > 2e-3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", [*UNETS, "Refiner"])
def test_equals_the_literal_form(family, mode):
    assert_same(inputs(family, steps=2, batch=2), structured(family, mode), literal(family, mode))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", ["Anima", "Cosmos"])
@torch.inference_mode()
def test_a_transformer_equals_the_literal_form(family, mode):
    clip, model = tiny_clip(family), tiny_model(family).clone()

    def context(text):
        ((tensor, extra),) = plain(clip, text)
        conds = model.model.extra_conds(**extra, cross_attn=tensor, device="cpu")
        return conds["c_crossattn"].cond

    def ids(text):
        return [token for token, _ in clip.tokenize(text)["t5xxl"][0] if token > 1]

    full = context(PROMPT)
    sequences, every = [full], full.clone()
    for text, *_ in PHRASES:
        count, sequences = len(ids(text)), [*sequences, full.clone()]
        start = next(i for i in range(20) if ids(PROMPT)[i : i + count] == ids(text))
        for sequence in (sequences[-1], every):
            sequence[:, start : start + count] = context(text)[:, :count]

    def forward(layer, x, *_, **__):
        pairs = [(full, s) if mode == "values" else (s, every) for s in sequences]
        qkv = [(*layer.compute_qkv(x, a)[:2], layer.compute_qkv(x, b)[2]) for a, b in pairs]
        return sum(layer.compute_attention(*each) for each in qkv) / len(pairs)

    for site in architecture_of(model).sites:
        name = f"diffusion_model.blocks.{site.index}.cross_attn.forward"
        model.add_object_patch(name, partial(forward, site.module))
    expected = {"model": model, "positive": plain(clip, PROMPT)}
    arguments = inputs(family, (8, 8), steps=2, cfg=1.0)
    wanted = stock(arguments | expected)
    effect = distance(stock(arguments | {"positive": expected["positive"]}), wanted)
    assert distance(stock(arguments | structured(family, mode)), wanted) < effect / 30


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "case", ["cfg 1", "long negative", "same negative", "zero negative", "combined", "area"]
)
def test_only_the_conditioning_with_the_phrases_changes(case, mode):
    clip, arguments = tiny_clip("SD15"), inputs(steps=2)
    actual, expected = structured("SD15", mode), literal("SD15", mode)
    for side in (actual, expected):
        positive = side["positive"]
        in_area = nodes.ConditioningSetArea().append(positive, 64, 128, 64, 0, 1.0)[0]
        side |= {
            "cfg 1": {"cfg": 1.0},
            "long negative": {"negative": plain(clip, "cat " * 100)},
            "same negative": {"negative": plain(clip, PROMPT)},
            "zero negative": {"negative": nodes.ConditioningZeroOut().zero_out(positive)[0]},
            "combined": {"positive": plain(clip, "a forest") + positive},
            "area": {"positive": plain(clip, "a forest") + in_area},
        }[case]
    assert_same(arguments, actual, expected)


@pytest.mark.parametrize("mode", MODES)
def test_clip_skip_weights_embeddings_and_a_second_chunk(mode, tmp_path, monkeypatch):
    (clip,) = nodes.CLIPSetLastLayer().set_last_layer(tiny_clip("SD15"), -2)
    save_file({"vectors": torch.randn(2, WIDTH)}, tmp_path / "knit.safetensors")
    monkeypatch.setattr(clip.tokenizer.clip_l, "embedding_directory", [str(tmp_path)])
    phrase = "a (red:1.4) embedding:knit cube"
    prompt = "cat " * 80 + f"{phrase} here"
    conditioning = bound(clip, prompt, "[a red cube]")
    actual = structured("SD15", mode, clip=clip, conditioning=conditioning)
    expected = literal("SD15", mode, clip, prompt, [(phrase, 77 + 1 + 5, 5)])
    assert distance(stock(inputs(steps=2) | actual), stock(inputs(steps=2) | expected)) < 2e-5
    with pytest.raises(BindingError, match="same CLIP"):
        structured("SD15", mode, conditioning=conditioning)


@pytest.mark.parametrize("mode", MODES)
def test_the_conditioning_alone_brings_it_and_shares_a_batch_with_the_negative(mode):
    both, batches = structured("SD15", mode), []
    model = tiny_model("SD15").clone()
    model.set_model_unet_function_wrapper(
        lambda apply, c: (
            batches.append(len(c["input"])),
            apply(c["input"], c["timestep"], **c["c"]),
        )[1]
    )
    alone = stock(inputs(steps=2, model=model, positive=both["positive"]))
    assert torch.equal(alone, stock(inputs(steps=2) | both))
    assert batches == [2, 2]


def test_sdxl_keeps_its_pooled_output_and_sizes():
    ((tensor, extra),) = bound(tiny_clip("SDXL"), PROMPT, EDITS)
    sized = [[tensor, extra | {"width": 640}]]
    ((kept, after),) = structured("SDXL", "values", conditioning=sized)["positive"]
    assert kept is tensor
    assert after["pooled_output"] is extra["pooled_output"]
    assert after["width"] == 640


@pytest.mark.parametrize(("mode", "per_layer"), [("values", 1), ("conjunction", 4)])
def test_attentions_per_layer_and_no_encoding_while_sampling(mode, per_layer, monkeypatch):
    model, calls = tiny_model("SD15").clone(), []
    model.model_options["transformer_options"]["optimized_attention_override"] = (
        lambda attend, q, k, *a, **kw: (calls.append(k.shape[1]), attend(q, k, *a, **kw))[1]
    )
    arguments = inputs(steps=1, cfg=1.0) | structured("SD15", mode, model=model)
    monkeypatch.setattr(tiny_clip("SD15").cond_stage_model, "encode_token_weights", None)
    stock(arguments)
    assert calls.count(77) == 16 * per_layer


class Adapter:
    """IPAdapter's habits: it adds itself to whatever holds its slot, and passes no options."""

    def __init__(self):
        self.extras = []

    def add(self, extra):
        self.extras.append(extra)

    def __call__(self, q, k, v, options):
        return attention(q, k, v, options["n_heads"]) + sum(self.extras) * q


def with_adapter(model):
    model = model.clone()
    for place in ((site.stage, site.index) for site in architecture_of(model).sites):
        slots = model.model_options["transformer_options"].get("patches_replace", {})
        if (*place, 0) not in slots.get("attn2", {}):
            model.set_model_attn2_replace(Adapter(), *place, 0)
        model.model_options["transformer_options"]["patches_replace"]["attn2"][(*place, 0)].add(0.1)
    return model


@pytest.mark.parametrize("mode", MODES)
def test_with_another_attention_patch_in_either_order(mode):
    before = structured("SD15", mode, model=with_adapter(tiny_model("SD15")))
    after = structured("SD15", mode)
    after["model"] = with_adapter(after["model"])
    for actual in (before, after):
        assert_same(inputs(steps=2), actual, literal("SD15", mode, extra=0.1))


@pytest.mark.parametrize("mode", MODES)
def test_with_rbind_in_either_order(mode):
    arguments = inputs(steps=2) | structured("SD15", mode)
    samples, _ = guided(arguments, "balanced")
    first = structured("SD15", mode, model=applied(tiny_model("SD15"), "balanced"))
    assert torch.equal(stock(arguments | first), samples)
    x = [latent(arguments["model"])]
    ((actual, _),) = gradients(arguments["model"], arguments["positive"], x)
    ((frugal, _),) = gradients(arguments["model"], arguments["positive"], x, frugal=True)
    assert distance(frugal, actual) < 1e-4
    without = bound(tiny_clip("SD15"), PROMPT, EDITS)
    assert distance(actual, gradients(tiny_model("SD15"), without, x)[0][0]) > 0.01
    # The first layer's queries are unchanged, so its losses show whose keys are read.
    both = (arguments["positive"], without)
    a, b = (gradients(tiny_model("SD15"), c, x, layers="input.1")[0][1] for c in both)
    torch.testing.assert_close(a, b)


@pytest.mark.parametrize("mode", MODES)
def test_strength_0_or_no_phrases_is_stock(mode):
    arguments = inputs(positive=plain(tiny_clip("SD15"), PROMPT), steps=2)
    no_phrases = bound(tiny_clip("SD15"), PROMPT, "cube: red")
    for idle in (structured("SD15", mode, 0.0), structured("SD15", mode, conditioning=no_phrases)):
        assert torch.equal(stock(arguments | idle), stock(arguments))
    half, whole = (stock(arguments | structured("SD15", mode, s)) for s in (0.5, 1.0))
    assert 0.3 < distance(half, stock(arguments)) / distance(whole, stock(arguments)) < 0.7


def test_refusals_name_the_fix():
    with pytest.raises(BindingError, match=r"SD3 has joint attention.*R-Bind"):
        structured("SD3", "auto")
    with pytest.raises(BindingError, match="Put Bind Prompt"):
        structured("SD15", "auto", conditioning=plain(tiny_clip("SD15"), PROMPT))
    both = structured("SD15", "values")
    other = plain(tiny_clip("SD15"), "a forest")
    (mixed,) = nodes.ConditioningAverage().addWeighted(both["positive"], other, 0.5)
    with pytest.raises(BindingError, match="ConditioningAverage"):
        stock(inputs(model=both["model"], positive=mixed))


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a white sheep and a red car", True),
        ("a photo of a cat on a mat and a dog on a rug", True),
        ("a black and white cat on a sofa", False),
        ("a man with a red hat and a blue scarf", False),
        ("a red cube on a blue ball", False),
    ],
)
def test_auto_takes_conjunction_for_a_top_level_and(prompt, expected):
    assert is_conjunction(extract(prompt)) == expected
