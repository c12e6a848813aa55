"""Memory estimates against a count on the meta device, at the real models' sizes."""

from unittest import mock

import node_helpers
import pytest
import tiny
import torch
from counting import META, counted, on_meta
from hosted import bound
from semantic_binding.binding.host.autograd.footprint import Footprint
from semantic_binding.binding.host.models import architecture_of
from semantic_binding.binding.host.models.families import family_of
from semantic_binding.lab.random_models import FLUX, SD15, SDXL, mmdit
from tiny import TINY, UNETS, WIDTH, tiny_clip

NOUNS = "cube ball cat dog bird fox bear owl" + " and so on" * 20


def sizes(config, *names):
    return {name: config[name] for name in names}


_FLUX = sizes(FLUX, "hidden_size", "num_heads", "axes_dim", "depth", "depth_single_blocks")
_FLUX2 = {"axes_dim": [32] * 4, "mlp_ratio": 3.0, "depth": 8}
_QWEN = {"num_layers": 60, "attention_head_dim": 128, "num_attention_heads": 24}
_QWEN |= {"axes_dims_rope": (16, 56, 56)}
_OMNIGEN = {"num_layers": 32, "num_refiner_layers": 2, "num_kv_heads": 7, "axes_dim_rope": [40] * 3}
# What differs from the tiny model. The text's own width stays small, and counts for nothing.
# HiDream cannot be counted: its experts choose their tokens by value.
REAL = {
    "SD15": sizes(SD15, "model_channels", "channel_mult"),
    "SD20": sizes(SD15, "model_channels", "channel_mult") | {"num_head_channels": 64},
    "SDXL": SDXL | sizes(TINY["SDXL"][1], "context_dim", "adm_in_channels"),
    "SD3": mmdit(24, num_blocks=24, adm_in_channels=2 * WIDTH),
    "SD3.5": mmdit(
        24, num_blocks=24, adm_in_channels=2 * WIDTH, x_block_self_attn_layers=range(13)
    ),
    "Flux": _FLUX,
    "Chroma": _FLUX | {"out_dim": 3072},
    "Flux2": _FLUX2 | {"hidden_size": 6144, "num_heads": 48, "depth_single_blocks": 48},
    "Klein": _FLUX2 | {"hidden_size": 4096, "num_heads": 32, "depth_single_blocks": 24},
    "ZImage": {"dim": 3840, "n_layers": 30, "n_heads": 30, "n_kv_heads": 30, "n_refiner_layers": 2}
    | {"axes_dims": [32, 48, 48], "ffn_dim_multiplier": 8 / 3},
    "QwenImage": _QWEN,
    "QwenImage21": _QWEN | {"num_layers": 32, "num_attention_heads": 32},
    "Flux3": {"hidden_size": 3072, "num_heads": 24, "depth": 5, "depth_single_blocks": 28},
    "MOSS": {"dim": 3072, "ffn_dim": 8192, "num_heads": 24, "num_layers": 42},
    "Krea2": {"features": 6144, "heads": 48, "kvheads": 12, "layers": 28},
    "Anima": {"model_channels": 2048, "num_blocks": 28, "num_heads": 16, "mlp_ratio": 4},
    "Kandinsky": {
        "model_dim": 2560,
        "ff_dim": 10240,
        "axes_dims": (32, 48, 48),
        "num_visual_blocks": 50,
    },
    "LongCat": _FLUX | {"depth": 10, "depth_single_blocks": 20},
    "Lumina": {"dim": 2304, "n_layers": 26, "n_heads": 24, "n_kv_heads": 8, "n_refiner_layers": 2}
    | {"axes_dims": [32, 32, 32], "ffn_dim_multiplier": 4.0},
    "MageFlow": _QWEN | {"num_layers": 12},
    "AuraFlow": {
        "dim": 3072,
        "n_layers": 36,
        "n_double_layers": 4,
        "n_heads": 12,
        "global_conddim": 3072,
    },
    "Ideogram": {"num_layers": 34, "num_attention_heads": 18, "attention_head_dim": 256}
    | {"intermediate_size": 12288, "mrope_section": (24, 20, 20)},
    "PixelDiT": {"num_groups": 24, "hidden_size": 1536, "patch_depth": 14},
    "OmniGen": _OMNIGEN | {"hidden_size": 2520, "num_attention_heads": 21},
    "Boogu": _OMNIGEN
    | {"hidden_size": 3360, "num_attention_heads": 28, "num_double_stream_layers": 8},
    "Lens": {
        "num_layers": 48,
        "attention_head_dim": 64,
        "num_attention_heads": 24,
        "axes_dims_rope": (8, 28, 28),
    },
    "JoyImage": {
        "hidden_size": 3072,
        "num_attention_heads": 24,
        "num_layers": 20,
        "rope_dim_list": [16, 56, 56],
    },
}


def ratio(family, frugal, subjects=0, references=0, batch=1):
    """The estimate over the count, for a picture of the family's usual size."""
    (name, config), dtype = TINY[family], torch.float16 if family in UNETS else torch.bfloat16
    with mock.patch.dict(TINY, {family: (name, config | REAL[family])}):
        model = on_meta(lambda: tiny.build(family, dtype=dtype))
    form = model.model.latent_format
    side = {"SD15": 64, "SD20": 96}.get(family, 64 if form.latent_channels >= 64 else 128)
    shape = torch.Size(
        [batch, form.latent_channels, *[1] * (form.latent_dimensions - 2), side, side]
    )
    nouns = NOUNS.split()[:subjects]
    conditioning = bound(tiny_clip(family), NOUNS, "\n".join(f"[subject] {n}: {n}" for n in nouns))
    if references:
        images = [torch.zeros(1, *shape[1:], device=META)] * references
        conditioning = node_helpers.conditioning_set_values(
            conditioning, {"reference_latents": images}
        )
    architecture = architecture_of(model)
    chosen = architecture.choose(family_of(model).layers_for(architecture))
    count, reading, cond = counted(
        model, architecture, chosen, conditioning, shape, frugal, subjects
    )
    estimate = Footprint(reading, cond).needed(shape, frugal)
    print(f"{family}, frugal {frugal}: {estimate / 2**30:.2f} GiB for {count / 2**30:.2f}")
    return estimate / count


QUICK = ("SD15", "SD3.5", "Klein", "ZImage", "Flux")


@pytest.mark.parametrize("frugal", [False, True])
@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in REAL]
)
def test_the_estimate_is_at_most_30_percent_over_and_never_under(family, frugal):
    assert 1 <= ratio(family, frugal, subjects=2) <= 1.3


@pytest.mark.parametrize("frugal", [False, True])
@pytest.mark.parametrize(
    ("family", "case"),
    [("Flux2", {"references": 3}), ("SD15", {"subjects": 8}), ("SD3", {"batch": 4})],
)
def test_the_estimate_follows_references_subjects_and_the_batch(family, case, frugal):
    assert 1 <= ratio(family, frugal, **case) <= 1.3
