"""Every stock node that patches a supported model, beside regions and R-Bind."""

import importlib
import random
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import comfy.model_management
import comfy.ops
import folder_paths
import node_helpers
import pytest
import torch
from comfy_extras import nodes_model_patch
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
from neighbours import (
    check_gradient,
    check_negligible,
    executed,
    loaded,
    stock_node,
    stock_nodes,
    tiny_vae,
    with_both,
    with_regions,
)
from semantic_binding.binding.guidance.presets import PRESETS, Settings
from semantic_binding.binding.host.refusal import NoGradient
from semantic_binding.binding.methods.inspection import inspect
from semantic_binding.binding.methods.rbind import Guided, with_rbind
from semantic_binding.binding.methods.regions import Shared
from semantic_binding.lab import random_models
from test_weights import lora_for, low_vram, poison, with_lora  # noqa: F401
from tiny import TINY, WIDTH, build, tiny_clip, tiny_model

CAST = {"operations": comfy.ops.manual_cast}
IMAGE = torch.rand(1, 32, 32, 3, generator=torch.Generator().manual_seed(0))  # not the run's size


def z_image_control():
    control = importlib.import_module("comfy.ldm.lumina.controlnet").ZImage_Control
    network = control(256, 8, 4, 256, 1.0, n_control_layers=10, refiner_control=True, **CAST)
    return {"model_patch": loaded(network), "vae": tiny_vae(16), "image": IMAGE}


def qwen_control():
    network = nodes_model_patch.QwenImageBlockWiseControlNet(6, dim=64, **CAST)
    return {"model_patch": loaded(network), "vae": tiny_vae(16, is_video=True), "image": IMAGE}


def qwen21_control():
    kind = importlib.import_module("comfy.ldm.qwen_image21.model").QwenImage21FunControl
    network = kind(2, inner_dim=64, attention_head_dim=32, **CAST)
    vae = SimpleNamespace(spacial_compression_encode=lambda: 16)
    return {"model_patch": loaded(network), "vae": vae, "mask": IMAGE[..., 0]}


def uso():
    network = nodes_model_patch.SigLIPMultiFeatProjModel(4, 2, 8, 64, **CAST)
    states = torch.randn(1, 20, 4, 8, generator=torch.Generator().manual_seed(0))
    seen = SimpleNamespace(all_hidden_states=states, penultimate_hidden_states=states[:, -2])
    return {"model_patch": loaded(network), "clip_vision_output": seen}


def supir():
    """A tenth as wide as the host builds it."""
    parts, network = importlib.import_module("comfy.ldm.supir.supir_modules"), torch.nn.Module()
    sizes = {"context_dim": 2 * WIDTH, "adm_in_channels": WIDTH + 1536}
    network.control_model = parts.GLVControl(4, 32, transformer_depth=(1, 1, 1), **sizes, **CAST)
    own, joined = [32] * 4 + [64] * 3 + [128] * 3, [32] * 2 + [64] * 3 + [128] * 4 + [0]
    adapters = [parts.ZeroSFT(a, a, b, **CAST) for a, b in zip(own, joined, strict=True)]
    for at in (6, 3):
        adapters.insert(at, parts.ZeroCrossAttn(max(own[at], 64), joined[at], **CAST))
    adapters[3] = parts.ZeroCrossAttn(own[3], joined[3], **CAST)
    network.project_modules = torch.nn.ModuleList(adapters)
    image = IMAGE.repeat(1, 4, 4, 1)
    return {"model_patch": loaded(network), "vae": tiny_vae(4), "image": image, "restore_cfg": 0}


def lllite():
    names = ("self_attn_q_proj", "cross_attn_q_proj", "mlp_layer1")
    sizes = {"conditioning1.conv1": (8, 3), "conditioning1.conv3": (8,), "conditioning1.proj": (8,)}
    for name in (f"dit_blocks_{block}_{name}" for block in range(4) for name in names):
        sizes |= {f"{name}.down": (8, 96), f"{name}.cond_to_film": (8, 8)}
    state = {f"lllite_{name}.weight": torch.empty(size) for name, size in sizes.items()}
    network = importlib.import_module("comfy.ldm.anima.lllite").AnimaLLLite(state, {}, **CAST)
    return {"model_patch": loaded(network), "image": IMAGE}


def hypernetwork():
    folder = Path(tempfile.mkdtemp())
    layer = random_models.randomise(torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH)))
    torch.save({WIDTH: [layer.state_dict()] * 2}, path := folder / f"{folder.name}.pt")
    folder_paths.add_model_folder_path("hypernetworks", str(folder))
    return {"hypernetwork_name": path.name}


# By node: a family, and its inputs where the defaults would do nothing.
INSIDE = {
    "TomePatchModel": ("SD15", dict),
    "HyperTile": ("SD15", lambda: {"tile_size": 32, "swap_size": 3, "max_depth": 1}),
    "FreeU": ("SDXL", dict),
    "FreeU_V2": ("SDXL", dict),
    "HypernetworkLoader": ("SD15", hypernetwork),
    "PatchModelAddDownscale": ("SD15", lambda: {"end_percent": 1.0}),
    "SUPIRApply": ("SDXL", supir),
    "FluxKVCache": ("Flux2", dict),
    "USOStyleReference": ("Flux", uso),
    "ScaleROPE": ("Flux", lambda: {"scale_x": 2.0}),
    "ZImageFunControlnet": ("ZImage", z_image_control),
    "QwenImageDiffsynthControlnet": ("QwenImage", qwen_control),
    "ZImageFunControlnet/2.1": ("QwenImage21", qwen21_control),
    "AnimaLLLiteApply": ("Anima", lllite),
    "NAGuidance": ("Flux", dict),
}
AROUND = {
    "LatentApplyOperationCFG": ("SD15", lambda: {"operation": lambda latent: latent.tanh()}),
    "PerpNeg": ("SD15", lambda: {"empty_conditioning": plain(tiny_clip("SD15"), "a hat")}),
    "ModelSamplingDiscrete": ("SD15", lambda: {"sampling": "v_prediction"}),
    "ModelComputeDtype": ("SD15", lambda: {"dtype": "fp32"}),
    "UNetSelfAttentionMultiply": ("SD15", lambda: {"q": 1.5}),
    "UNetCrossAttentionMultiply": ("SD15", lambda: {"q": 1.5}),
    "EasyCache": ("Flux", lambda: {"reuse_threshold": 3.0, "start_percent": 0.0}),
    "LazyCache": ("SD3", lambda: {"reuse_threshold": 3.0, "start_percent": 0.0}),
    "ForecastCache": ("Flux", lambda: {"reuse_threshold": 3.0, "start_percent": 0.0}),
    "QwenImage21Cache": ("QwenImage21", lambda: {"device": "cpu"}),
    "SeamlessTiling": ("Flux", dict),
    "BlockSparseAttention": ("Flux", lambda: {"selection": {"selection": "sol-attn"}}),
    "TorchCompileModel": ("SD3", lambda: {"backend": "eager"}),
    "LoraModelLoader": ("SD15", lambda: {"lora": lora_for(tiny_model("SD15"))}),
    "ModelMergeSimple": ("SD3", lambda: {"model2": with_lora(build("SD3")), "ratio": 0.5}),
    "ChromaRadianceOptions": ("Radiance", dict),
    "Epsilon Scaling": ("SD15", dict),
    "SkipLayerGuidanceSD3": ("SD3", lambda: {"layers": "1", "start_percent": 0.0}),
    "SkipLayerGuidanceDiT": ("Flux", lambda: {"double_layers": "1", "start_percent": 0.0}),
    "SkipLayerGuidanceDiTSimple": ("Flux", lambda: {"double_layers": "1"}),
    "SelfAttentionGuidance": ("SD15", dict),
    "PerturbedAttentionGuidance": ("SD15", dict),
    "ModelSamplingContinuousEDM": ("SD15", dict),
    "ModelSamplingContinuousV": ("SD15", dict),
    "RescaleCFG": ("SD15", dict),
    "TemporalScoreRescaling": ("SD3", dict),
}
_ON_SD3 = """ModelSamplingSD3 ModelSamplingAuraFlow ModelSamplingFlux ModelNoiseScale CFGOverride
ModelAttentionBackend DifferentialDiffusion Mahiro RenormCFG CFGZeroStar CFGNorm FreSca APG TCFG"""
AROUND |= dict.fromkeys(_ON_SD3.split(), ("SD3", dict))
NODES = INSIDE | AROUND
# Video, audio and 3D; other families; training; other LoRA loaders and merges; several cards.
OTHERS = """Video|Wan|wan|LTXV|MiniMax|UNetTemporal|ContextWindows|Splat|StableCascade|HiDreamO1
|SenseNova|LoraLoader|LoadLoraModel|TrainLora|ModelMerge|MultiGPU|SelectModelDevice"""


@torch.inference_mode()
def patched(name):
    family, more = NODES[name]
    node, model = stock_node(name.partition("/")[0]), tiny_model(family)
    if family == "SDXL":  # these patches choose their blocks by width
        model = random_models.build(
            "SDXL", TINY["SDXL"][1] | {"model_channels": 32, "channel_mult": [1, 2, 4]}
        )
    elif re.search("KVCache|Lora|Merge", name):  # which change the network itself
        model = build(family)
    return executed(node, **{"model1" if "Merge" in name else "model": model}, **more())


def referring(name):
    def change(conditioning):
        if name not in ("FluxKVCache", "USOStyleReference"):
            return conditioning
        reference = latent(tiny_model(NODES[name][0]), size=(6, 10), seed=3)
        return node_helpers.conditioning_set_values(
            conditioning, {"reference_latents": [reference]}
        )

    return change


def test_no_stock_patch_is_left_out():
    others = re.compile(OTHERS, re.VERBOSE)
    assert len(stock_nodes()) > 50
    assert [name for name in stock_nodes() if name not in NODES and not others.search(name)] == []


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("Compile" in n)) for n in NODES]
)
def test_a_negligible_strength_is_stock(name):
    check_negligible(NODES[name][0], lambda: patched(name), referring(name))


@pytest.mark.parametrize("name", [name for name in AROUND if re.fullmatch("[a-zA-Z]+Cache", name)])
def test_under_a_step_cache_rbind_runs_the_model_and_skipped_steps_are_not_counted(name):
    family = NODES[name][0]
    small = {"steps": 20, "cfg": 1.0, "latent_image": {"samples": torch.zeros(1, 4, 8, 8)}}
    acted, skipped = [], []

    def note(report, _):
        acted.append(report.find(Shared)[0].steps)
        skipped.extend(any(fact.skipped) for fact in report.find(Guided))

    cached, whole = (
        stock(inputs(family, model=model) | small) for model in (patched(name), tiny_model(family))
    )
    assert distance(cached, whole) > 1e-3
    guided = with_rbind(patched(name), PRESETS["paper"], 1e-9, Settings(updates=1))
    for model in (patched(name), guided):
        stock(inputs(family, model=model, positive=with_regions(family, 1e-9, note)) | small)
    assert acted[0] == acted[1]
    assert skipped == [False]


@pytest.mark.parametrize("name", INSIDE)
def test_the_gradient_passes_through_the_patch(name):
    family, model = NODES[name][0], patched(name)
    conditioning = referring(name)(bound(tiny_clip(family)))
    side = 32 if name == "PatchModelAddDownscale" else 16
    check_gradient(model, conditioning, latent(model, size=(side, side)), "all")


@pytest.mark.parametrize("name", ["ZImageFunControlnet", "QwenImageDiffsynthControlnet"])
def test_a_patchs_released_weights_do_not_reach_the_gradient(name, poison, low_vram):  # noqa: F811
    family, x = NODES[name][0], [latent(tiny_model(NODES[name][0]))]
    model, conditioning = patched(name), bound(tiny_clip(family))
    ((expected, _),) = gradients(model, conditioning, x)
    assert distance(expected, gradients(tiny_model(family), conditioning, x)[0][0]) > 0.05
    held = poison()
    assert distance(gradients(model, conditioning, x)[0][0], expected) < 1e-4
    assert not held


class Counter:
    def __init__(self):
        self.calls, self.nested, self.generator = 0, {"seen": []}, torch.Generator().manual_seed(0)

    def __call__(self, h, options):
        self.calls += 1
        self.nested["seen"].append(h.shape)
        self.total = getattr(self, "total", None)
        if self.total is None:
            self.total = torch.zeros(())
        elif torch.is_inference_mode_enabled():
            self.total += 1
        drawn = torch.rand((), generator=self.generator) + torch.rand(()) + random.random()
        return h + 1e-3 * (self.calls + len(self.nested["seen"]) + self.total + 100 * drawn)


def counting_closure():
    calls = 0

    def patch(h, options):
        nonlocal calls
        calls += 1
        return h + 1e-2 * calls

    return patch


@pytest.mark.parametrize("make", [Counter, counting_closure])
def test_no_extra_pass_leaves_state_in_a_patch(make):
    def with_patch():
        random.seed(0)
        model = tiny_model("SD15").clone()
        model.set_model_input_block_patch(make())
        return model

    check_negligible("SD15", with_patch)
    results = []
    for is_inspected in (False, True):
        model, arguments = with_patch(), inputs(steps=1)
        stock(arguments | {"model": model})
        if is_inspected:
            with torch.inference_mode():
                inspect(model, arguments["positive"], latent(model))
        results.append(stock(arguments | {"model": model}))
    assert torch.equal(*results)


def test_a_patch_inside_a_block_may_overwrite_what_it_has_read():
    def squash(n, options):
        n[..., :8] = n[..., :8] * n.mean(-1, keepdim=True).tanh()
        return n

    model = tiny_model("SD15").clone()
    model.set_model_attn1_output_patch(squash)
    check_gradient(model, bound(tiny_clip("SD15")), latent(model))


def test_a_patch_that_crashes_under_autograd_is_no_gradient():
    model = tiny_model("SD15").clone()
    model.set_model_input_block_patch(lambda h, _: torch.from_numpy(h.numpy()))
    with pytest.raises(NoGradient, match=r"no gradient passes through it \(Can't call numpy"):
        gradients(model, bound(tiny_clip("SD15")), [latent(model)])


def test_a_loop_over_the_blocks_that_passes_no_options_is_still_bound():
    """As TeaCache's, and other copies of an old forward pass."""
    with torch.inference_mode():
        model = build("Flux")
    expected, network = with_both("Flux", model, 1.0), model.model.diffusion_model
    loop = network.forward_orig

    def old_loop(*args, transformer_options=None, **kwargs):
        return loop(*({} if isinstance(value, dict) else value for value in args), **kwargs)

    with mock.patch.object(network, "forward_orig", old_loop):
        assert distance(with_both("Flux", model, 1.0), expected) < 1e-5


def coupling(other, share):
    """As Attention Couple: right of the base prompt's share, the picture gets another."""

    def spread(q, k, v, options):
        kinds, repeats = options["cond_or_uncond"], other.shape[1] // k.shape[1]
        qs, ks = [], []
        for kind, own_q, own_k in zip(kinds, q.chunk(len(kinds)), k.chunk(len(kinds)), strict=True):
            qs += [own_q] * (2 - kind)
            ks += [own_k.repeat(1, repeats, 1), other.expand(len(own_k), -1, -1)][: 2 - kind]
        return torch.cat(qs), torch.cat(ks), torch.cat(ks)

    def gather(out, options):
        kinds, (height, width) = options["cond_or_uncond"], options["activations_shape"][-2:]
        parts = iter(out.chunk(sum(2 - kind for kind in kinds)))
        left = (torch.arange(width) < share * width).repeat(height)[:, None]
        return torch.cat(
            [next(parts) if k else next(parts).where(left, next(parts)) for k in kinds]
        )

    model = tiny_model("SD15").clone()
    model.set_model_attn2_patch(spread)
    model.set_model_attn2_output_patch(gather)
    return model


def test_under_attention_couple_the_base_prompt_alone_is_bound():
    clip, two = tiny_clip("SD15"), {"latent_image": {"samples": torch.zeros(2, 4, 16, 16)}}
    other = plain(clip, "a green hat " * 30)[0][0]
    assert other.shape[1] == 2 * 77
    check_negligible("SD15", lambda: coupling(other, 0.5), **two)
    check_gradient(coupling(other, 0.5), bound(clip), latent(tiny_model("SD15")))
    unused, alone = (
        with_both("SD15", m, 1.0, **two) for m in (coupling(other, 1), tiny_model("SD15"))
    )
    assert distance(unused, alone) < 1e-3


def test_style_tokens_before_the_text_do_not_shift_the_words():
    """They take a share of the attention. In the first block, the rest is split as before."""
    model, conditioning = patched("USOStyleReference"), bound(tiny_clip("Flux"))

    def read(guider, options):
        cut, cond = reading_pass(guider, "block.0"), guider.conds["positive"][0]
        maps = cut.attention(cond, latent(model), torch.tensor([0.8]), options)
        return maps / maps.sum(-1, keepdim=True)

    conditioning = referring("USOStyleReference")(conditioning)
    styled, alone = (
        during_sampling(m, conditioning, latent(model), read) for m in (model, tiny_model("Flux"))
    )
    assert distance(styled, alone) < 0.02


@pytest.mark.slow
def test_regions_do_not_make_a_compiled_model_compile_again():
    def graphs(strength):
        torch.compiler.reset()
        found = []
        model = executed(
            stock_node("TorchCompileModel"),
            model=tiny_model("SD3"),
            backend=lambda graph, *_, **__: found.append(graph) or graph.forward,
        )
        stock(inputs("SD3", model=model, positive=with_regions("SD3", strength), steps=8, cfg=1.0))
        return len(found)

    assert 0 < graphs(1.0) <= graphs(0.0)
