"""Bind Prompt on every family's tiny model."""

import comfy.cldm.cldm
import comfy.controlnet
import comfy.ldm.modules.attention as host
import comfy.model_management
import comfy.ops
import comfy.samplers
import node_helpers
import nodes
import pytest
import torch
from comfy_extras.nodes_pag import PerturbedAttentionGuidance
from hosted import distance, guided, inputs, latent, plain, stock
from semantic_binding.binding.host.models import architecture_of
from semantic_binding.binding.host.text.conditioning import KEY
from semantic_binding.binding.methods import regions, sharing
from semantic_binding.binding.spec import Spec, apply_edits
from semantic_binding.lab import random_models
from semantic_binding.lab.bench.timing import peak_bytes
from semantic_binding.nodes import reports
from semantic_binding.nodes.prompt import BindPrompt
from test_sampling import state
from test_structure import structured, with_adapter
from tiny import FAMILIES, TINY, build, tiny_clip, tiny_model

PROMPT = "a red cube and a fluffy crimson ball, at dusk"
SUBJECTS = "[subject] cube: a red cube\n[subject] ball: a fluffy crimson ball"
BOXES = f"{SUBJECTS}\n[box] cube: 0, 0, 50, 100\n[box] ball: 50, 0, 100, 100"


@torch.inference_mode()
def bind(family, edits=SUBJECTS, strength=1.0, prompt=PROMPT, annotate=None):
    spec = apply_edits(Spec(prompt), edits)
    assert not spec.notes
    return regions.bind(tiny_clip(family), spec, strength, annotate, reports.Audience())[0]


def both(family="SD15", **changes):
    """The inputs with Bind Prompt, and with CLIP Text Encode."""
    arguments = inputs(family, **changes)
    return arguments | {"positive": bind(family)}, arguments | {
        "positive": plain(tiny_clip(family), PROMPT)
    }


@pytest.mark.parametrize("family", ["SD15", "SD3"])
@pytest.mark.parametrize("name", ["basic", "split", "sub_quad", "narrow kernel", "narrow override"])
def test_any_attention_back_end_gives_the_same_picture(family, name, monkeypatch):
    def narrow(q, k, v, heads, mask=None, **more):
        """As the quantised kernels: no mask, and only the usual head widths."""
        assert mask is None
        if more.get("skip_reshape"):
            raise ValueError("unsupported head width")
        return host.attention_pytorch(q, k, v, heads, **more)

    arguments, _ = both(family, steps=2)
    expected = stock(arguments)
    if name == "narrow override":
        arguments["model"] = arguments["model"].clone()
        options = arguments["model"].model_options["transformer_options"]
        options["optimized_attention_override"] = lambda _, *a, **k: narrow(*a, **k)
    else:
        backend = getattr(host, f"attention_{name}", None) or host.wrap_attn(narrow)
        for module in (host, comfy.ldm.modules.diffusionmodules.mmdit):
            monkeypatch.setattr(module, "optimized_attention", backend)
    assert distance(stock(arguments), expected) < 1e-4


def test_grouped_queries_that_reach_the_attention_call():
    def fewer_keys(keep):
        with torch.inference_mode():
            model = build("SD15")
        for site in architecture_of(model).sites:
            layer = site.module

            def forward(x, context, transformer_options, layer=layer, **_):
                q, k, v = (
                    t.unflatten(-1, (8, -1)).transpose(1, 2)
                    for t in (layer.to_q(x), layer.to_k(context), layer.to_v(context))
                )
                k, v = (t[:, ::4].repeat_interleave(keep // 2, 1) for t in (k, v))
                options = {"transformer_options": transformer_options, "skip_reshape": True}
                return layer.to_out(host.optimized_attention(q, k, v, 8, **options))

            name = next(n for n, m in model.model.named_modules() if m is layer)
            model.add_object_patch(f"{name}.forward", forward)
        return stock(both(steps=1, model=model)[0])

    assert distance(fewer_keys(2), fewer_keys(8)) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_equals_single_pictures(family):
    arguments, _ = both(family, steps=2, batch=3)
    second = {"samples": torch.zeros(1, 4, 16, 16), "batch_index": [1]}
    in_batch = arguments["latent_image"] | {"batch_index": [0, 1, 2]}
    together = stock(arguments | {"latent_image": in_batch})
    assert distance(stock(arguments | {"latent_image": second}), together[1:2]) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_nothing_to_do_is_clip_text_encode(family):
    clip = tiny_clip(family)
    for text, strength, why in [
        ("a red cube", 1.0, "one subject"),
        ("masterpiece", 1.0, "no subject"),
        ("a red cube BREAK a blue ball", 0.0, "strength is 0"),
    ]:
        out = BindPrompt.execute(clip, text, strength, "")
        assert why in out.ui["text"][0]
        assert "hooks" not in dict(out.args[0][0][1])
        arguments = inputs(family, steps=1, size=(8, 8), positive=plain(clip, text))
        assert torch.equal(stock(arguments | {"positive": out.args[0]}), stock(arguments))


@pytest.mark.parametrize("family", ["SD15", "Flux"])
def test_a_small_strength_makes_a_small_change(family):
    arguments, without = both(family, steps=2)
    small, whole = (
        distance(stock(arguments | {"positive": bind(family, strength=s)}), stock(without))
        for s in (0.02, 1.0)
    )
    assert 0 < small < 0.15 * whole


@pytest.mark.parametrize("family", ["SD15", "SD3.5", "Flux"])
def test_a_cancelled_run_leaves_nothing_behind(family):
    arguments, without = both(family, steps=2)
    expected, bound, before = stock(without), stock(arguments), state(arguments["model"])

    def cancel(*_):
        raise comfy.model_management.InterruptProcessingException

    with (
        architecture_of(arguments["model"]).sites[1].module.register_forward_hook(cancel),
        pytest.raises(comfy.model_management.InterruptProcessingException),
    ):
        stock(arguments)
    assert state(arguments["model"]) == before
    assert torch.equal(stock(without), expected)
    assert torch.equal(stock(arguments), bound)


@pytest.mark.parametrize("name", comfy.samplers.KSampler.SAMPLERS)
def test_every_sampler(name, shown):
    arguments, _ = both("SD3", size=(4, 4), steps=3, cfg=1.0, sampler_name=name)
    if name == "dpm_adaptive":  # which takes hundreds of steps on a random model
        arguments["model"] = arguments["model"].clone()
        arguments["model"].set_model_sampler_post_cfg_function(lambda given: 0 * given["denoised"])
    stock(arguments)
    assert shown[0].startswith("Regions acted")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_second_pass_is_stock(family, shown):
    picture = {"samples": latent(tiny_model(family), size=(8, 8))}
    arguments, without = both(family, latent_image=picture, denoise=0.6)
    assert torch.equal(stock(arguments), stock(without))
    assert "denoise 0.6 or less" in shown[0]


@pytest.mark.parametrize("family", ["SD15", "Flux2"])
@pytest.mark.parametrize("scheduler", comfy.samplers.KSampler.SCHEDULERS)
def test_denoise_is_recognised_on_every_schedule(family, scheduler, shown):
    model = tiny_model(family).clone()
    model.set_model_unet_function_wrapper(lambda _, call: call["input"])
    arguments, _ = both(family, model=model, scheduler=scheduler, cfg=1.0)
    arguments["latent_image"] = {"samples": latent(model, size=(4, 4))}
    cases = [(4, 0.6), (8, 0.6), (20, 0.6), (20, 0.45), (8, 0.1)]
    # These leave less noise at denoise 0.7 than the model's own schedule does at 0.6.
    is_steep = scheduler in ("kl_optimal", *("karras", "exponential") * (family == "Flux2"))
    for steps, denoise in cases + [(20, 0.7)] * (not is_steep):
        stock(arguments | {"steps": steps, "denoise": denoise})
        assert ("denoise 0.6 or less" in shown.pop()) == (denoise <= 0.6), (steps, denoise)


@pytest.mark.parametrize("how", ["img2img", "inpainting"])
def test_no_prior_is_imposed_on_a_picture(how):
    picture = {"samples": latent(tiny_model("SD15"))}
    picture |= {"noise_mask": torch.ones(1, 1, 16, 16)} if how == "inpainting" else {}
    arguments = inputs(latent_image=picture, denoise=0.8 if how == "img2img" else 1.0)
    placed, boxed, free = (
        bind("SD15", edits) for edits in (f"{SUBJECTS}\n[place] cube: right", BOXES, SUBJECTS)
    )
    for positive in (placed, boxed):
        assert torch.equal(*(stock(arguments | {"positive": p}) for p in (positive, free)))
        assert not torch.equal(*(stock(inputs(positive=p)) for p in (positive, free)))


@pytest.mark.parametrize("family", ["SD15", "Flux"])
@pytest.mark.parametrize("at", [1, 3, 6])
@torch.inference_mode()
def test_a_run_in_two_parts_gives_the_whole_runs_picture(family, at):
    a, without = both(family, steps=8, size=(8, 8))
    shared, node = (
        (8, 3.0, "euler", "normal", a["positive"], a["negative"]),
        nodes.KSamplerAdvanced(),
    )
    (half,) = node.sample(a["model"], "enable", 1, *shared, a["latent_image"], 0, at, "enable")
    (whole,) = node.sample(a["model"], "disable", 1, *shared, half, at, 8, "disable")
    assert distance(whole["samples"], stock(a)) < 1e-3 * distance(stock(without), stock(a)) + 1e-5


@torch.inference_mode()
def test_it_works_behind_the_stock_conditioning_nodes(shown):
    arguments, without = both(steps=2)
    positive, expected, forest = (
        arguments["positive"],
        stock(arguments),
        plain(tiny_clip("SD15"), "a forest"),
    )
    (zeroed,), (zeroed_plain,) = (
        nodes.ConditioningZeroOut().zero_out(a["positive"]) for a in (arguments, without)
    )
    assert torch.equal(*(stock(arguments | {"negative": n}) for n in (zeroed, zeroed_plain)))
    assert torch.equal(
        stock(arguments | {"positive": positive + positive}),
        stock(arguments | {"positive": positive + bind("SD15")}),
    )
    assert distance(stock(arguments | {"positive": positive + positive}), expected) < 1e-4

    def in_area(conditioning):
        area = nodes.ConditioningSetArea().append(conditioning, 72, 128, 64, 0, 1.0)[0]
        return stock(arguments | {"positive": forest + area, "steps": 1})

    change = (in_area(positive) - in_area(without["positive"])).abs()
    assert change[..., :8].max() < 1e-3 * change[..., 8:].max()

    config = TINY["SD15"][1] | {"num_heads": 8, "hint_channels": 3, "dtype": torch.float32}
    config.pop("out_channels")
    network = random_models.randomise(
        comfy.cldm.cldm.ControlNet(**config, operations=comfy.ops.manual_cast)
    )
    control = comfy.controlnet.ControlNet(network, load_device=torch.device("cpu"))

    def controlled(given):
        pair = nodes.ControlNetApplyAdvanced().apply_controlnet(
            given["positive"], given["negative"], control, torch.ones(1, 128, 128, 3), 1.0, 0.0, 1.0
        )
        return stock(given | dict(zip(("positive", "negative"), pair, strict=True)))

    assert distance(controlled(arguments), controlled(without)) > 0.01
    assert distance(controlled(arguments), expected) > 0.01
    assert all(text.startswith("Regions acted") for text in shown)


def test_flux_guidance_and_another_encoders_conditioning(shown):
    arguments, without = both("Flux", steps=1)
    first = node_helpers.conditioning_set_values(arguments["positive"], {"guidance": 2.0})
    other = node_helpers.conditioning_set_values(without["positive"], {"guidance": 2.0})
    samples = stock(arguments | {"positive": first})
    assert torch.equal(samples, stock(arguments | {"positive": bind("Flux", annotate=other)}))
    assert not torch.equal(samples, stock(arguments | {"positive": other}))


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("averaged", "ConditioningAverage"),
        ("negative", "only as its negative"),
        ("late", "time range"),
        ("merged tokens", "changes the model's tokens"),
    ],
)
def test_when_it_cannot_act_the_picture_is_stock_and_the_node_says_why(how, cause, shown):
    def changed(given):
        positive, model = given["positive"], given["model"].clone()
        if how == "averaged":
            return given | {
                "positive": nodes.ConditioningAverage().addWeighted(
                    positive, given["negative"], 0.5
                )[0]
            }
        if how == "negative":
            return given | {"positive": given["negative"], "negative": positive}
        if how == "late":
            late = nodes.ConditioningSetTimestepRange().set_range(positive, 0.7, 1.0)[0]
            return given | {"positive": given["negative"] + late}
        model.set_model_attn2_patch(lambda x, k, v, _: (x, k[:, :50], v[:, :50]))
        return given | {"model": model}

    arguments, without = map(changed, both())
    assert torch.equal(stock(arguments), stock(without))
    assert shown[0].startswith("No regions")
    assert cause in shown[0]


def test_a_replaced_attention_keeps_both_its_own_effect_and_the_regions():
    arguments, _ = both(steps=1)
    added, idle = with_adapter(arguments["model"]), with_adapter(arguments["model"])
    for adapter in idle.model_options["transformer_options"]["patches_replace"]["attn2"].values():
        adapter.extras.clear()
    assert distance(stock(arguments | {"model": idle}), stock(arguments)) < 1e-5
    assert distance(stock(arguments | {"model": added}), stock(arguments)) > 0.01


def test_a_disturbed_extra_pass_does_not_move_the_regions(monkeypatch):
    reads, after = [], sharing.Regions.after
    monkeypatch.setattr(sharing.Regions, "after", lambda *a: (reads.append(1), after(*a))[1])
    node = PerturbedAttentionGuidance()
    model = (getattr(node, "execute", None) or node.patch)(tiny_model("SD15"), 3.0)[0]
    stock(both(steps=1, model=model)[0])
    assert len(reads) == 5


@pytest.mark.parametrize("family", ["SD15", "Flux"])
def test_with_rbind_and_structure_diffusion(family, shown):
    edits = f"cube: red\nball: crimson\n[a fluffy crimson ball]\n{SUBJECTS}"
    arguments = inputs(family, steps=2, positive=bind(family, edits))
    samples, report = guided(arguments)
    assert report.startswith("Guided")
    assert "Bind Prompt: Regions acted" in report
    assert "skipped" not in report
    assert not torch.equal(samples, stock(arguments))
    if family == "SD15":
        stacked = structured(family, "conjunction", conditioning=arguments["positive"])
        assert distance(stock(arguments | stacked), stock(arguments)) > 1e-3
        assert "StructureDiffusion: Applied" in shown[-2]


def test_memory_grows_linearly_with_the_picture():
    small, large = (
        peak_bytes(lambda side=side: stock(both("Flux", size=(side, 64), steps=1, cfg=1.0)[0]))
        for side in (128, 512)
    )
    assert large / small < 4.1


def test_break_starts_a_clip_chunk_where_it_parts_subjects():
    prompt, clip = "a red cube, BREAK blue ball", tiny_clip("SD15")
    edits = "[subject] cube: red\n[subject] ball: blue\n[blue ball]"
    conditioning = bind("SD15", edits, prompt=prompt)
    ((tensor, extra),) = conditioning
    expected = torch.cat([plain(clip, text)[0][0] for text in ("a red cube,", "blue ball")], 1)
    torch.testing.assert_close(tensor, expected, atol=1e-4, rtol=1e-4)
    ((_, prepared),) = extra[KEY][0].prepared.values()
    assert [member.words for member in prepared.cast.members] == [(2, 3), (78, 79)]
    assert structured("SD15", "values", conditioning=conditioning)["positive"][0][0] is tensor
    assert torch.equal(
        bind("Flux", edits, prompt=prompt)[0][0], plain(tiny_clip("Flux"), prompt)[0][0]
    )


def test_a_subjects_own_encoding_keeps_the_scene_and_the_weights():
    prompt = "(anime:1.2), a (red:1.3) cube, a (blue:0.8) ball, at dusk"
    ((_, extra),) = bind(
        "SD15", "[subject] cube: a red cube\n[subject] ball: a blue ball", prompt=prompt
    )
    ((_, prepared),) = extra[KEY][0].prepared.values()
    expected = plain(tiny_clip("SD15"), "(anime:1.2), a (red:1.3) cube, at dusk")[0][0]
    torch.testing.assert_close(prepared.apart[0][0], expected)


def test_more_subjects_than_the_limit_are_named():
    names = [f"thing{i}" for i in range(10)]
    spec = apply_edits(Spec(", ".join(names)), "\n".join(f"[subject] {name}" for name in names))
    with torch.inference_mode():
        conditioning, (fact,) = regions.bind(tiny_clip("SD3"), spec, 1.0)
    assert fact.left_out == names[8:]
    assert stock(inputs("SD3", steps=1, positive=conditioning)).isfinite().all()


@pytest.mark.parametrize(
    ("until", "sampler", "steps"), [(1, "euler", 3), (1, "heun", 3), (0.3, "euler", 2)]
)
def test_the_report_counts_the_steps_in_which_regions_acted(until, sampler, steps, shown):
    arguments, _ = both("SD3", size=(4, 4), steps=5, sampler_name=sampler)
    (early,) = nodes.ConditioningSetTimestepRange().set_range(arguments["positive"], 0, until)
    stock(arguments | {"positive": early + arguments["negative"]})
    assert shown[0].startswith(f"Regions acted in {steps} of 5 steps.")


@pytest.mark.parametrize(("place", "how"), [("", "Regions acted"), ("left", "its place")])
def test_a_reference_image_takes_the_place_of_the_order_of_mention(place, how, shown):
    edits = "[subject] cat: red\n[subject] dog: blue" + f"\n[place] cat: {place}" * bool(place)
    a = inputs("Flux", positive=bind("Flux", edits, prompt="a red cat and a blue dog"), steps=2)
    reference = {"reference_latents": [latent(a["model"])]}
    stock(a | {"positive": node_helpers.conditioning_set_values(a["positive"], reference)})
    stock(a)
    referring, alone = shown
    assert "order of mention" not in referring
    assert how in referring
    assert ("order of mention" in alone) == (not place)
