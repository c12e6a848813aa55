"""Other packs' real source. PACKS_DIR is a folder of them, such as ComfyUI's custom_nodes."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import comfy.ldm.lightricks.model
import comfy.sample
import comfy.samplers
import comfy.supported_models
import node_helpers
import pytest
import torch
from aiohttp import web
from hosted import bound, distance, gradients, inputs, latent, plain, stock
from neighbours import check_gradient, check_negligible, executed, with_both
from semantic_binding.binding.host.models import architecture_of
from semantic_binding.binding.host.swap import swapped
from test_samplers import Push, gaussian, sample
from test_weights import with_lora
from tiny import WIDTH, build, tiny_clip, tiny_model


def part_of(pack, module):
    """One module of a pack, whose `__init__.py` would change the host for all later tests."""
    folder = Path(os.environ.get("PACKS_DIR", "")) / pack
    if "PACKS_DIR" not in os.environ or not folder.is_dir():
        pytest.skip(f"PACKS_DIR has no {pack}")
    sys.modules.setdefault(pack, ModuleType(pack)).__path__ = [str(folder)]
    return importlib.import_module(f"{pack}.{module}")


def with_sampler(sampler):
    @torch.inference_mode()
    def run(a):
        model, empty = a["model"], a["latent_image"]["samples"]
        empty = comfy.sample.fix_empty_latent_channels(model, empty)
        sigmas = comfy.samplers.calculate_sigmas(model.model.model_sampling, "normal", a["steps"])
        noise, conds = comfy.sample.prepare_noise(empty, 1), (a["positive"], a["negative"])
        return comfy.sample.sample_custom(
            model, noise, a["cfg"], sampler, sigmas, *conds, empty, disable_pbar=True, seed=1
        )

    return run


def check_acts(family, make, **more):
    """Stock at a negligible strength, and not at the usual one."""
    check_negligible(family, make, **more)
    strong, weak = (with_both(family, make(), strength, **more) for strength in (1.0, 1e-9))
    assert strong.isfinite().all()
    assert distance(strong, weak) > 1e-3


@torch.inference_mode()
def gguf_pair(family, form, path, dtype=torch.float32):
    """A model read from a GGUF file, and one with the same weights dequantized."""
    nodes, gguf = part_of("ComfyUI-GGUF", "nodes"), importlib.import_module("gguf")
    dense, writer, kind = (
        build(family),
        gguf.GGUFWriter(path, "flux"),
        gguf.GGMLQuantizationType[form],
    )
    for name, weight in dense.model.diffusion_model.state_dict().items():
        if name.endswith("weight") and weight.ndim == 2 and weight.shape[1] % 32 == 0:
            packed = gguf.quantize(weight.numpy(), kind)
            weight.copy_(torch.from_numpy(gguf.dequantize(packed, kind)))
            writer.add_tensor(name, packed, raw_dtype=kind)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with mock.patch("semantic_binding.lab.random_models.randomise"):
        model = build(family, operations=nodes.GGMLOps(), dtype=dtype)
    model.model.diffusion_model.load_state_dict(nodes.gguf_sd_loader(path))
    return nodes.GGUFModelPatcher.clone(model), dense


@pytest.mark.parametrize(
    ("family", "form"),
    [("Flux", "Q4_0"), ("ZImage", "Q8_0"), ("QwenImage", "Q5_1"), ("SDXL", "Q8_0")],
)
def test_gguf(family, form, tmp_path):
    model, dense = gguf_pair(family, form, tmp_path / "model.gguf")
    conditioning, x = bound(tiny_clip(family)), [latent(dense)]
    for pair in ((model, dense), (with_lora(model, dense), with_lora(dense))):
        (actual, _), (expected, _) = (gradients(m, conditioning, x)[0] for m in pair)
        assert distance(actual, expected) < 0.02  # the pack dequantizes in fp16
    check_acts(family, lambda: model)


def test_gguf_in_fp16_with_one_large_activation(tmp_path):
    model, _ = gguf_pair("Flux", "Q8_0", tmp_path / "model.gguf", torch.float16)
    layer = model.model.diffusion_model.double_blocks[0].img_mlp[2]
    layer.register_forward_pre_hook(lambda _, x: x[0] + 10_000 * (torch.arange(256) == 0))
    ((gradient, _),) = gradients(model, bound(tiny_clip("Flux")), [latent(model)])
    assert gradient.isfinite().all()
    assert gradient.any()


@torch.inference_mode()
def with_ipadapter():
    node, model = (
        part_of("ComfyUI_IPAdapter_plus", "IPAdapterPlus").IPAdapterEmbeds,
        tiny_model("SD15"),
    )
    torch.manual_seed(0)
    sites = sorted(architecture_of(model).sites, key=lambda site: site.stage == "middle")
    layers = {
        f"{2 * at + 1}.to_{part}_ip.weight": torch.randn_like(site.module.to_k.weight) / 6
        for at, site in enumerate(sites)
        for part in "kv"
    }
    project = {"proj.weight": torch.randn(4 * WIDTH, 8), "proj.bias": torch.zeros(4 * WIDTH)}
    project |= {"norm.weight": torch.ones(WIDTH), "norm.bias": torch.zeros(WIDTH)}
    embeds = {"pos_embed": torch.randn(1, 8), "neg_embed": torch.zeros(1, 8)}
    return executed(
        node, model=model, ipadapter={"image_proj": project, "ip_adapter": layers}, **embeds
    )


def test_ipadapter():
    check_acts("SD15", with_ipadapter)
    conditioning, x = bound(tiny_clip("SD15")), latent(tiny_model("SD15"))
    gradient = check_gradient(with_ipadapter(), conditioning, x)
    assert distance(gradient, gradients(tiny_model("SD15"), conditioning, [x])[0][0]) > 0.01


@pytest.mark.parametrize("name", ["dpmpp_sde", "dpmpp_2m_sde", "dpmpp_3m_sde_gpu"])
def test_impact_detailers(name):
    sampling = part_of("ComfyUI-Impact-Pack", "modules.impact.impact_sampling")
    mask = (torch.arange(16) > 3).float().expand(1, 1, 16, 16)
    crop = {"samples": latent(tiny_model("SD15")), "noise_mask": mask}

    @torch.inference_mode()
    def detail(a):
        settings = (
            a["model"],
            1,
            a["steps"],
            a["cfg"],
            name,
            "karras",
            a["positive"],
            a["negative"],
        )
        return sampling.ksampler_wrapper(*settings, a["latent_image"], 0.9)["samples"]

    check_acts("SD15", lambda: tiny_model("SD15"), sample=detail, latent_image=crop)


def res4lyf(name):
    server = SimpleNamespace(routes=web.RouteTableDef())  # it adds its own when it is imported
    with swapped(
        sys.modules, "server", SimpleNamespace(PromptServer=SimpleNamespace(instance=server))
    ):
        return comfy.samplers.KSAMPLER(getattr(part_of("RES4LYF", "beta"), f"sample_{name}"))


@pytest.mark.parametrize("family", ["SD15", "Flux"])
@pytest.mark.parametrize("name", ["res_2m", "res_2s", "deis_3m_ode"])
def test_res4lyf(name, family):
    check_acts(family, lambda: tiny_model(family), sample=with_sampler(res4lyf(name)))


@pytest.mark.parametrize("family", ["SD15", "SD3"])
def test_res4lyf_keeps_a_move_as_a_stock_solver_does(family):
    def effect(sampler):
        moved, still = (sample(family, sampler, r, gaussian(family), 20) for r in (Push(0.1), None))
        return moved - still

    assert distance(effect(res4lyf("res_2s_ode")), effect("heun")) < 0.1


def halves():
    left = (torch.arange(128) < 64).float().expand(1, 128, 128)
    return left, 1 - left


@torch.inference_mode()
def with_ppm_couple(family, base):
    if not hasattr(comfy.supported_models, "MOSSImage"):
        pytest.skip("ComfyUI-ppm's nodes do not load on this host")
    node = part_of("ComfyUI-ppm", "src.nodes_ppm.attention_couple_ppm").AttentionCouplePPM
    (left, right), clip = halves(), tiny_clip(family)
    masks = (left, right) if base == "left" else (left + right, 0 * right)
    conds = {"base_cond": plain(clip), "cond_1": plain(clip, "a green hat " * 30)}
    return executed(node, model=build(family), **conds, base_mask=masks[0], mask_1=masks[1])


@pytest.mark.parametrize("family", ["SD15", "SDXL", "Anima"])
def test_ppm_attention_couple(family):
    check_acts(family, lambda: with_ppm_couple(family, "left"))
    x = latent(tiny_model(family))
    check_gradient(with_ppm_couple(family, "left"), bound(tiny_clip(family)), x)
    unused, alone = (
        with_both(family, m, 1.0) for m in (with_ppm_couple(family, "all"), tiny_model(family))
    )
    assert distance(unused, alone) < 1e-3


@pytest.mark.parametrize("name", ["euler_dy", "euler_smea_dy"])
def test_ppm_samplers_which_also_call_the_model_at_other_sizes(name):
    function = getattr(part_of("ComfyUI-ppm", "src.sampling.ppm_dyn_sampling"), f"sample_{name}")
    sampler = comfy.samplers.KSAMPLER(function, {"s_extra_steps": True})
    check_acts("SD15", lambda: tiny_model("SD15"), sample=with_sampler(sampler), steps=6)


def test_prompt_control_couple():
    couple = part_of("comfyui-prompt-control", "prompt_control.attention_couple_ppm")

    def coupled(conditioning, mask=None):
        values = {"mask": halves()[1] if mask is None else mask, "mask_strength": 1.0}
        other = node_helpers.conditioning_set_values(plain(tiny_clip("SD15"), "a hat"), values)
        return couple.set_cond_attnmask(conditioning, other, fill=True)

    model = tiny_model("SD15")
    check_acts("SD15", lambda: model, change=coupled)
    check_gradient(model, coupled(bound(tiny_clip("SD15"))), latent(model))
    unused = with_both("SD15", model, 1.0, lambda c: coupled(c, 0 * halves()[1]))
    assert distance(unused, with_both("SD15", model, 1.0)) < 1e-3


def test_teacache():
    if not hasattr(comfy.ldm.lightricks.model, "precompute_freqs_cis"):
        pytest.skip("TeaCache does not load on this host")
    node = part_of("ComfyUI-TeaCache", "nodes").TeaCache

    @torch.inference_mode()
    def cached(threshold=10.0):
        return executed(node, model=build("Flux"), rel_l1_thresh=threshold, cache_device="cpu")

    steps = {"steps": 20, "cfg": 1.0}
    assert distance(*(stock(inputs("Flux", model=cached(t), **steps)) for t in (10.0, 0))) > 1e-3
    check_acts("Flux", cached, **steps)
    never, alone = (with_both("Flux", cached(threshold), 1.0, cfg=1.0) for threshold in (1e-9, 0))
    assert distance(never, alone) < 1e-3
