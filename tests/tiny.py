"""Every family, tiny, from the host's own classes, with its real tokenizer."""

import base64
import importlib
import json
from contextlib import ExitStack
from functools import cache
from unittest import mock

import comfy.sd
import comfy.supported_models
import pytest
import torch
from comfy import sd1_clip, sdxl_clip
from comfy.ldm.chroma.model import ChromaParams
from comfy.supported_models_base import ClipTarget
from comfy.text_encoders import flux, pixart_t5, qwen_image, qwen_vl, sd2_clip, sd3_clip, z_image
from semantic_binding.lab import random_models
from semantic_binding.lab.random_models import FLUX, SD15, SDXL, mmdit, randomise
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

WIDTH = 32
_SMALL = SD15 | {"model_channels": 32, "channel_mult": [1, 1, 2, 2], "context_dim": WIDTH}
_FLUX = FLUX | {"hidden_size": 64, "num_heads": 2, "axes_dim": [8, 12, 12], "vec_in_dim": WIDTH}
_FLUX |= {"depth": 3, "depth_single_blocks": 1}
_FLUX2 = _FLUX | {"image_model": "flux2", "in_channels": 128, "out_channels": 128, "patch_size": 1}
_FLUX2 |= {"axes_dim": [8] * 4, "vec_in_dim": None, "qkv_bias": False}
_FLUX2 |= {"global_modulation": True, "mlp_silu_act": True, "ops_bias": False}
_FLUX2 |= {"context_in_dim": 3 * WIDTH, "default_ref_method": "index"}
_FLUX2 |= {"txt_ids_dims": [3]} if "txt_ids_dims" in FLUX else {}
_CHROMA = {key: value for key, value in _FLUX.items() if key in ChromaParams.__dataclass_fields__}
_CHROMA |= {"image_model": "chroma", "in_channels": 64, "out_channels": 64, "in_dim": 64}
_CHROMA |= {"out_dim": 64, "hidden_dim": 32, "n_layers": 1}

# The host's configuration class, and its settings.
TINY = {
    "SD15": ("SD15", _SMALL),
    "SD20": ("SD20", _SMALL | {"use_linear_in_transformer": True, "num_head_channels": 16}),
    "SDXL": (
        "SDXL",
        SDXL
        | {
            "model_channels": 64,
            "channel_mult": [1, 1, 1],
            "context_dim": 2 * WIDTH,
            "adm_in_channels": WIDTH + 1536,
            "transformer_depth": [0, 0, 1, 1, 2, 2],
            "transformer_depth_middle": 1,
            "transformer_depth_output": [0, 0, 0, 1, 1, 1, 2, 2, 2],
        },
    ),
    "SD3": ("SD3", mmdit(2, num_blocks=6, adm_in_channels=2 * WIDTH)),
    "SD3.5": (
        "SD3",
        mmdit(2, num_blocks=6, adm_in_channels=2 * WIDTH)
        | {"qk_norm": "rms", "x_block_self_attn_layers": [0, 1]},
    ),
    "Flux": ("Flux", _FLUX),
    "Flux2": ("Flux2", _FLUX2),
    "Klein": ("Flux2", _FLUX2 | {"guidance_embed": False}),
    "Chroma": ("Chroma", _CHROMA),
    "ZImage": (
        "ZImage",
        {"image_model": "lumina2", "in_channels": 16, "dim": 256, "n_layers": 6, "n_heads": 8}
        | {"n_kv_heads": 4, "n_refiner_layers": 1, "qk_norm": True, "cap_feat_dim": WIDTH}
        | {"axes_dims": [8, 12, 12], "z_image_modulation": True, "time_scale": 1000.0}
        | {"pad_tokens_multiple": 32, "ffn_dim_multiplier": 1.0},
    ),
    "QwenImage": (
        "QwenImage",
        {"image_model": "qwen_image", "num_layers": 6, "attention_head_dim": 32}
        | {"num_attention_heads": 2, "joint_attention_dim": WIDTH, "axes_dims_rope": (8, 12, 12)},
    ),
    "Krea2": (
        "Krea2",
        {"image_model": "krea2", "features": 64, "tdim": 32, "txtdim": WIDTH, "heads": 2}
        | {"kvheads": 1, "layers": 6, "txtheads": 2, "txtkvheads": 2},
    ),
}
FAMILIES = tuple(TINY)
UNETS = ("SD15", "SD20", "SDXL")


def _need(family):
    present = {
        "Klein": hasattr(flux, "klein_te"),
        "Krea2": hasattr(comfy.supported_models, "Krea2"),
    }
    if not present.get(family, True):
        pytest.skip(f"this host has no {family}")


def build(family, **options):
    _need(family)
    return random_models.build(*TINY[family], **options)


@cache
@torch.inference_mode()
def tiny_model(family):
    return build(family)


def _tekken():
    """Mistral's vocabulary comes with its weights, so this is a small one in the same format."""
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
    specials += [f"<SPECIAL_{i}>" for i in range(len(specials), 16)]
    pieces = [bytes([b]) for b in range(256)] + [
        b"re",
        b"red",
        b" red",
        b"be",
        b"cu",
        b" cu",
        b" a",
    ]
    config = {"default_vocab_size": len(specials) + len(pieces), "default_num_special_tokens": 16}
    vocab = [{"rank": i, "token_bytes": base64.b64encode(p).decode()} for i, p in enumerate(pieces)]
    special = [{"rank": i, "token_str": text} for i, text in enumerate(specials)]
    return json.dumps({"config": config, "vocab": vocab, "special_tokens": special}).encode()


def _bytes(*_, **__):
    vocabulary = {
        piece: i for i, piece in enumerate(["<unk>", "<s>", *sorted(ByteLevel.alphabet())])
    }
    tokenizer = Tokenizer(BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def _target(family, t5, clips):
    if family == "Krea2":
        krea2 = importlib.import_module("comfy.text_encoders.krea2")
        return krea2.Krea2Tokenizer, krea2.Krea2TEModel
    if family == "Klein":
        return flux.KleinTokenizer, flux.klein_te()
    return {
        "SD15": (sd1_clip.SD1Tokenizer, sd1_clip.SD1ClipModel),
        "SD20": (sd2_clip.SD2Tokenizer, sd2_clip.SD2ClipModel),
        "SDXL": (sdxl_clip.SDXLTokenizer, sdxl_clip.SDXLClipModel),
        "SD3": (sd3_clip.SD3Tokenizer, sd3_clip.sd3_clip(clips, clips, t5)),
        "Flux": (flux.FluxTokenizer, flux.FluxClipModel),
        "Flux2": (flux.Flux2Tokenizer, flux.Flux2TEModel),
        "Chroma": (pixart_t5.PixArtTokenizer, pixart_t5.PixArtT5XXL),
        "ZImage": (z_image.ZImageTokenizer, z_image.ZImageTEModel),
        "QwenImage": (qwen_image.QwenImageTokenizer, qwen_image.QwenImageTEModel),
    }[family]


@cache
@torch.inference_mode()
def tiny_clip(family, t5=True, clips=True):
    if family == "SD3.5":
        return tiny_clip("SD3", t5, clips)
    _need(family)
    small = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    options = {f"clip_{name}_model_config": small | {"num_hidden_layers": 3} for name in "lgh"}
    options["t5xxl_model_config"] = {"num_layers": 1, "d_ff": 16, "num_heads": 1}
    for name in ("qwen3_4b", "qwen3vl_4b", "qwen25_7b", "mistral3_24b"):
        options[f"{name}_model_config"] = small | {"num_key_value_heads": 1}
    data = {"tekken_model": _tekken()} if family == "Flux2" else {}
    # Text encoders that can also see carry an image encoder of a fixed, large size.
    blind = (qwen_vl, "Qwen2VLVisionTransformer")
    if family == "Krea2":
        blind = (importlib.import_module("comfy.text_encoders.qwen3vl"), "Qwen3VLVisionModel")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(*blind, lambda *_, **__: None))
        if not hasattr(flux, "from_tekken_json"):  # its reader does not run with transformers 5
            stack.enter_context(mock.patch.object(flux, "load_mistral_tokenizer", return_value={}))
            stack.enter_context(
                mock.patch.object(flux.MistralTokenizerClass, "from_pretrained", _bytes)
            )
        clip = comfy.sd.CLIP(
            ClipTarget(*_target(family, t5, clips)),
            tokenizer_data=data,
            model_options={**options, "dtype": torch.float32},
        )
    randomise(clip.cond_stage_model)
    return clip
