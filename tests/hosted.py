"""Models from the host's own classes, with random weights, and ways to run the nodes on them."""

from functools import cache

import comfy.model_patcher
import comfy.samplers
import comfy.sd
import comfy.supported_models
import nodes
import torch
from comfy import sd1_clip, sdxl_clip
from comfy.supported_models_base import ClipTarget
from comfy.text_encoders import sd2_clip, sd3_clip
from semantic_binding.binding.guidance.presets import Settings
from semantic_binding.binding.host.conditioning import positive_bindings
from semantic_binding.binding.host.families import family_of
from semantic_binding.binding.host.gradient import GradientPass
from semantic_binding.binding.spec import Spec, apply_edits
from semantic_binding.nodes.bindings import EncodeBindings
from semantic_binding.nodes.rbind import RBindKSampler

FAMILIES = ("SD15", "SD20", "SDXL", "SD3", "SD3.5")
WIDTH = 32
PROMPT = "a red cube left of a fluffy crimson ball"
EDITS = "cube: red\nball: fluffy, crimson\ncube > left of > ball"
CPU = torch.device("cpu")

UNET = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "use_spatial_transformer": True,
    "use_temporal_attention": False,
    "legacy": False,
    "adm_in_channels": None,
}
SD1 = UNET | {
    "num_res_blocks": [2, 2, 2, 2],
    "transformer_depth": [1, 1, 1, 1, 1, 1, 0, 0],
    "transformer_depth_middle": 1,
    "transformer_depth_output": [1] * 9 + [0] * 3,
}
SDXL = UNET | {
    "num_res_blocks": [2, 2, 2],
    "use_linear_in_transformer": True,
    "num_classes": "sequential",
}
SD3 = {
    "input_size": None,
    "patch_size": 2,
    "in_channels": 16,
    "pos_embed_max_size": 192,
    "num_patches": 192**2,
}


def mmdit(depth, **more):
    params = {"in_features": 4096, "out_features": 64 * depth}
    embedder = {"target": "torch.nn.Linear", "params": params}
    return SD3 | {"depth": depth, "context_embedder_config": embedder, **more}


_SMALL = {"model_channels": 32, "channel_mult": [1, 1, 2, 2], "context_dim": WIDTH}
TINY = {
    "SD15": SD1 | _SMALL,
    "SD20": SD1 | _SMALL | {"use_linear_in_transformer": True},
    "SDXL": SDXL | {
        "model_channels": 64,
        "channel_mult": [1, 1, 1],
        "context_dim": 2 * WIDTH,
        "adm_in_channels": WIDTH + 1536,
        "transformer_depth": [0, 0, 1, 1, 2, 2],
        "transformer_depth_middle": 1,
        "transformer_depth_output": [0, 0, 0, 1, 1, 1, 2, 2, 2],
    },
    "SD3": mmdit(2, num_blocks=6, adm_in_channels=2 * WIDTH),
    "SD3.5": mmdit(2, num_blocks=6, adm_in_channels=2 * WIDTH)
    | {"qk_norm": "rms", "x_block_self_attn_layers": [0, 1]},
}  # fmt: skip


def randomise(module):
    """Seeded weights that keep activations near 1. Large ones repeat a pool, which is quicker."""
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(1_000_003, generator=generator)
    for name, tensor in module.state_dict().items():
        start = int(torch.randint(len(pool), (), generator=generator))
        repeats = (start + tensor.numel()) // len(pool) + 1
        values = pool.repeat(repeats)[start : start + tensor.numel()].view(tensor.shape)
        if tensor.ndim > 1:
            is_table = "embedding" in name or "shared" in name
            tensor.copy_(values.mul_(1 if is_table else tensor[0].numel() ** -0.5))
        else:
            tensor.copy_(0.1 * values + name.endswith("weight"))
    return module


def build(family, config=None, operations=None, dtype=torch.float32):
    """A host MODEL. Call it under inference mode to get what a loader node gives."""
    model_config = getattr(comfy.supported_models, family.removesuffix(".5"))(
        config or TINY[family]
    )
    model_config.set_inference_dtype(dtype, None)
    model_config.custom_operations = operations
    if family == "SD20" and config is None:
        model_config.unet_config["num_head_channels"] = 16
    model = model_config.get_model({})
    randomise(model.diffusion_model)
    return comfy.model_patcher.ModelPatcher(model, CPU, CPU)


@cache
@torch.inference_mode()
def tiny_model(family):
    return build(family)


@cache
@torch.inference_mode()
def tiny_clip(family, t5=True, clips=True):
    """The host's real tokenizers, before small random text encoders."""
    if family == "SD3.5":
        return tiny_clip("SD3", t5, clips)
    target = {
        "SD15": ClipTarget(sd1_clip.SD1Tokenizer, sd1_clip.SD1ClipModel),
        "SD20": ClipTarget(sd2_clip.SD2Tokenizer, sd2_clip.SD2ClipModel),
        "SDXL": ClipTarget(sdxl_clip.SDXLTokenizer, sdxl_clip.SDXLClipModel),
        "SD3": ClipTarget(sd3_clip.SD3Tokenizer, sd3_clip.sd3_clip(clips, clips, t5)),
    }[family]
    small = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": 2,
        "num_hidden_layers": 3,
    }
    options = {f"clip_{name}_model_config": small for name in "lgh"}
    options["t5xxl_model_config"] = {"num_layers": 1, "d_ff": 16, "num_heads": 1}
    clip = comfy.sd.CLIP(target, model_options={**options, "dtype": torch.float32})
    randomise(clip.cond_stage_model)
    return clip


def make_spec(prompt=PROMPT, edits=EDITS):
    spec = apply_edits(Spec(prompt), edits)
    assert not spec.notes
    return spec


@torch.inference_mode()
def bound(clip, prompt=PROMPT, edits=EDITS, conditioning=None):
    return EncodeBindings.execute(clip, make_spec(prompt, edits), conditioning).args[0]


@torch.inference_mode()
def plain(clip, prompt=""):
    return nodes.CLIPTextEncode().encode(clip, prompt)[0]


def inputs(family="SD15", size=(16, 16), batch=1, **changes):
    """The stock KSampler's inputs."""
    clip = tiny_clip(family)
    return {
        "model": tiny_model(family),
        "seed": 1,
        "steps": 4,
        "cfg": 3.0,
        "sampler_name": "euler",
        "scheduler": "normal",
        "positive": bound(clip),
        "negative": plain(clip),
        "latent_image": {"samples": torch.zeros(batch, 4, *size)},
        "denoise": 1.0,
    } | changes


@torch.inference_mode()
def stock(arguments):
    return nodes.KSampler().sample(**arguments)[0]["samples"]


@torch.inference_mode()
def guided(arguments, preset="paper", strength=1.0, **settings):
    """The latent and the report of R-Bind KSampler."""
    out = RBindKSampler.execute(
        **arguments, preset=preset, strength=strength, settings=Settings(**settings)
    )
    return out.args[0]["samples"], out.args[1]


@torch.inference_mode()
def during_sampling(model, conditioning, x, use):
    """Calls use(guider, model_options) where a sampler would run, with the model loaded."""
    results = []

    def sampler(wrapped, noise, sigmas, extra_args, **_):
        results.append(use(wrapped.inner_model, extra_args["model_options"]))
        return noise

    guider = comfy.samplers.CFGGuider(model)
    guider.set_conds(conditioning, conditioning)
    guider.sample(
        x, torch.zeros_like(x), comfy.samplers.KSAMPLER(sampler), torch.tensor([0.9, 0.0]), seed=0
    )
    return results[0]


def gradients(model, conditioning, latents, sigma=0.8, layers=None, weights=(1, 1, 1)):
    """The pack's gradient and losses at each latent."""
    family = family_of(model)

    def use(guider, options):
        (found,), _ = positive_bindings(guider)
        run = GradientPass(guider.inner_model, family.attention, layers or family.layers, weights)
        return [run(*found, x.clone(), torch.full((len(x),), sigma), options) for x in latents]

    return during_sampling(model, conditioning, latents[0], use)


def latent(model, batch=1, size=(16, 16), seed=0):
    channels = model.model.latent_format.latent_channels
    return torch.randn(batch, channels, *size, generator=torch.Generator().manual_seed(seed))


def distance(actual, expected):
    """Relative L2 error."""
    return float((actual - expected).norm() / expected.norm())
