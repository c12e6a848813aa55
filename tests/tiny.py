"""Every family, tiny, from the host's own classes, with its real tokenizer."""

import base64
import importlib
import io
import json
from contextlib import ExitStack
from functools import cache
from unittest import mock

import comfy.ops
import comfy.sd
import comfy.supported_models
import pytest
import sentencepiece
import torch
from comfy import sd1_clip, sdxl_clip
from comfy.ldm.chroma.model import ChromaParams
from comfy.ldm.chroma_radiance.model import ChromaRadianceParams
from comfy.supported_models_base import ClipTarget
from comfy.text_encoders import flux, sd3_clip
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
FAMILIES = tuple(TINY)  # every test of the methods runs these
UNETS = ("SD15", "SD20", "SDXL")

_AXES = [8, 12, 12]
_QWEN = {"num_layers": 4, "attention_head_dim": 32, "num_attention_heads": 2}
_COSMOS = {"max_img_h": 240, "max_img_w": 240, "max_frames": 8, "in_channels": 16}
_COSMOS |= {"out_channels": 16, "patch_spatial": 2, "patch_temporal": 1, "model_channels": 96}
_COSMOS |= {"num_blocks": 4, "num_heads": 2, "crossattn_emb_channels": WIDTH, "mlp_ratio": 1}
_COSMOS |= {"pos_emb_cls": "rope3d", "use_adaln_lora": True, "adaln_lora_dim": 8}
_OMNIGEN = {"hidden_size": 64, "num_layers": 4, "num_refiner_layers": 1, "num_kv_heads": 1}
_OMNIGEN |= {"num_attention_heads": 2, "axes_dim_rope": _AXES, "multiple_of": 8}
_LUMINA = TINY["ZImage"][1] | {"dim": 64, "n_heads": 2, "n_kv_heads": 1, "n_layers": 4}
_LUMINA |= {"z_image_modulation": False, "pad_tokens_multiple": None, "time_scale": 1.0}
_RADIANCE = {"image_model": "chroma_radiance", "in_channels": 3, "out_channels": 3, "patch_size": 2}
_RADIANCE |= {"nerf_hidden_size": 8, "nerf_mlp_ratio": 1, "nerf_depth": 1, "nerf_max_freqs": 2}
_RADIANCE |= {"nerf_tile_size": 0, "nerf_final_head_type": "linear", "nerf_embedder_dtype": None}
if "use_x0" in (_fields := ChromaRadianceParams.__dataclass_fields__):
    _RADIANCE |= dict.fromkeys({"use_x0", "use_sequential_txt_ids"} & _fields.keys(), False)
TINY |= {
    "Anima": ("Anima", _COSMOS),
    "Cosmos": ("CosmosT2IPredict2", _COSMOS),
    "Kandinsky": (
        "Kandinsky5Image",
        {"in_text_dim": WIDTH, "in_text_dim2": WIDTH, "time_dim": 32, "model_dim": 64, "ff_dim": 64}
        | {
            "visual_embed_dim": 64,
            "num_text_blocks": 1,
            "num_visual_blocks": 4,
            "axes_dims": _AXES,
        },
    ),
    "Refiner": (
        "SDXLRefiner",
        TINY["SDXL"][1] | {"context_dim": WIDTH, "adm_in_channels": WIDTH + 1280},
    ),
    "Pix2Pix": ("SD15_instructpix2pix", _SMALL | {"in_channels": 8}),
    "Fill": ("FluxInpaint", _FLUX | {"in_channels": 96}),
    "Radiance": ("ChromaRadiance", _CHROMA | _RADIANCE),
    "LongCat": ("LongCatImage", _FLUX | {"context_in_dim": WIDTH, "vec_in_dim": None}),
    "ZImagePixel": (
        "ZImagePixelSpace",
        TINY["ZImage"][1] | {"in_channels": 3, "decoder_hidden_size": 16, "decoder_max_freqs": 2},
    ),
    "Lumina": ("Lumina2", _LUMINA),
    "NetaYume": ("Lumina2", _LUMINA),
    "MageFlow": ("MageFlow", _QWEN | {"joint_attention_dim": WIDTH, "axes_dims_rope": _AXES}),
    "AuraFlow": (
        "AuraFlow",
        {"dim": 64, "n_layers": 5, "n_double_layers": 1, "n_heads": 2, "global_conddim": 64}
        | {"cond_seq_dim": 2048},
    ),
    "Ideogram": (
        "Ideogram4",
        _QWEN
        | {"intermediate_size": 64, "adaln_dim": 16, "llm_features_dim": 13 * WIDTH}
        | {"mrope_section": [6, 5, 5]},
    ),
    "PixelDiT": (
        "PixelDiTT2I",
        {"num_groups": 2, "hidden_size": 64, "pixel_hidden_size": 4, "pixel_attn_hidden_size": 32}
        | {"pixel_num_groups": 2, "patch_depth": 4, "pixel_depth": 1, "patch_size": 2}
        | {"txt_embed_dim": WIDTH},
    ),
    "OmniGen": ("Omnigen2", _OMNIGEN | {"text_feat_dim": WIDTH}),
    "Boogu": ("Boogu", _OMNIGEN | {"instruction_feat_dim": WIDTH, "num_double_stream_layers": 1}),
    "HiDream": (
        "HiDream",
        _QWEN
        | {"patch_size": 2, "in_channels": 16, "num_single_layers": 1, "axes_dims_rope": _AXES}
        | {"caption_channels": [4096, WIDTH], "text_emb_dim": 2 * WIDTH}
        | {"llama_layers": [0, 1, 1, 1, 1]},
    ),
    "Lens": ("Lens", _QWEN | {"enc_hidden_dim": WIDTH, "axes_dims_rope": _AXES}),
    "JoyImage": (
        "JoyImage",
        {"hidden_size": 64, "num_attention_heads": 2, "text_dim": WIDTH, "num_layers": 4}
        | {"rope_dim_list": _AXES},
    ),
    "QwenImage21": ("QwenImage21", _QWEN | {"context_in_dim": WIDTH, "axes_dims_rope": _AXES}),
    "Flux3": ("Flux3", {"hidden_size": 128, "num_heads": 1, "depth": 1, "depth_single_blocks": 4}),
    "MOSS": (
        "MOSSImage",
        {"dim": 64, "ffn_dim": 96, "num_heads": 2, "num_layers": 4, "text_dim": WIDTH},
    ),
}
TINY["Ideogram46"] = ("Ideogram46", TINY["Ideogram"][1] | {"ref_in_channels": 512})
MORE = tuple(family for family in TINY if family not in FAMILIES)  # see test_families.py

# In comfy.text_encoders: the module, its tokenizer, and its model or the function that makes one.
_ENCODERS = {
    "SD20": "sd2_clip SD2Tokenizer SD2ClipModel",
    "Flux": "flux FluxTokenizer FluxClipModel",
    "Flux2": "flux Flux2Tokenizer Flux2TEModel",
    "Klein": "flux KleinTokenizer klein_te",
    "Chroma": "pixart_t5 PixArtTokenizer PixArtT5XXL",
    "ZImage": "z_image ZImageTokenizer ZImageTEModel",
    "QwenImage": "qwen_image QwenImageTokenizer QwenImageTEModel",
    "Krea2": "krea2 Krea2Tokenizer Krea2TEModel",
    "Anima": "anima AnimaTokenizer AnimaTEModel",
    "Cosmos": "cosmos CosmosT5Tokenizer CosmosT5XXL",
    "Kandinsky": "kandinsky5 Kandinsky5TokenizerImage Kandinsky5TEModel",
    "LongCat": "longcat_image LongCatImageTokenizer LongCatImageTEModel",
    "Lumina": "lumina2 LuminaTokenizer LuminaModel",
    "NetaYume": "lumina2 NTokenizer te",
    "MageFlow": "mage_flow MageFlowTokenizer MageFlowTEModel",
    "AuraFlow": "aura_t5 AuraT5Tokenizer AuraT5Model",
    "Ideogram": "ideogram4 Ideogram4Tokenizer Ideogram4TEModel",
    "PixelDiT": "pixeldit PixelDiTGemma2Tokenizer PixelDiTGemma2TE",
    "OmniGen": "omnigen2 Omnigen2Tokenizer Omnigen2Model",
    "Boogu": "boogu BooguTokenizer BooguTEModel",
    "HiDream": "hidream HiDreamTokenizer HiDreamTEModel",
    "Lens": "gpt_oss LensTokenizer LensTEModel",
    "JoyImage": "joyimage JoyImageTokenizer JoyImageTEModel",
    "QwenImage21": "qwen_image21 QwenImage21Tokenizer QwenImage21TEModel",
    "Flux3": "flux Flux3Tokenizer Flux3TEModel",
    "MOSS": "moss_image MOSSImageTokenizer MOSSImageTEModel",
}
_SAME_ENCODER = {"SD3.5": "SD3", "Fill": "Flux", "Radiance": "Chroma", "ZImagePixel": "ZImage"}
_SAME_ENCODER |= {"Pix2Pix": "SD15", "Ideogram46": "Ideogram"}


def _need(family):
    is_old = family == "Klein" and not hasattr(flux, "klein_te")
    if is_old or not hasattr(comfy.supported_models, TINY[family][0]):
        pytest.skip(f"this host has no {family}")


def _shrunk(module, name, **sizes):
    """A part whose size the host has fixed."""
    large = getattr(importlib.import_module(module), name)
    return mock.patch(f"{module}.{name}", lambda *a, **k: large(*a, **k | sizes))


def build(family, **options):
    _need(family)
    with ExitStack() as stack:
        if family == "Anima":
            sizes = dict.fromkeys(["source_dim", "target_dim", "model_dim"], WIDTH)
            stack.enter_context(
                _shrunk("comfy.ldm.anima.model", "LLMAdapter", **sizes, num_heads=2)
            )
        model = random_models.build(*TINY[family], **options)
    if family == "Flux3":  # whose text has a fixed width
        layer = model.model.diffusion_model.txt_in
        narrow = type(layer)(8 * WIDTH, layer.out_features, False, dtype=model.model_dtype())
        model.model.diffusion_model.txt_in = narrow
        random_models.randomise(narrow)
    return model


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


def _sentencepiece():
    """Gemma's vocabulary comes with its weights too."""
    model, lines = io.BytesIO(), ["a red cube and a fluffy ball on the user prompt"] * 9
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        **{"model_type": "bpe", "vocab_size": 310, "byte_fallback": True, "minloglevel": 2},
        **{"add_dummy_prefix": False, "pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3},
    )
    return model.getvalue()


def _target(family, t5, clips):
    common = {
        "SD15": (sd1_clip.SD1Tokenizer, sd1_clip.SD1ClipModel),
        "SDXL": (sdxl_clip.SDXLTokenizer, sdxl_clip.SDXLClipModel),
        "Refiner": (sdxl_clip.SDXLTokenizer, sdxl_clip.SDXLRefinerClipModel),
        "SD3": (sd3_clip.SD3Tokenizer, sd3_clip.sd3_clip(clips, clips, t5)),
    }
    if family in common:
        return common[family]
    name, *parts = _ENCODERS[family].split()
    module = importlib.import_module(f"comfy.text_encoders.{name}")
    tokenizer, model = (getattr(module, part) for part in parts)
    kind = {"model_type": "gemma3_4b"} if family == "NetaYume" else {}
    return tokenizer, model if isinstance(model, type) else model(**kind)


def _vocabulary(family, options):
    """The tokenizer's data, where a checkpoint would bring it. It may add to the options."""
    if family == "Lens":  # another byte-level vocabulary, in which the template's head is longer
        qwen = tiny_clip("ZImage").tokenizer.qwen3_4b.tokenizer
        qwen = getattr(qwen, "backend_tokenizer", None) or qwen._builder
        lens = importlib.import_module("comfy.text_encoders.gpt_oss")
        options["txt_offset"] = len(qwen.encode(lens._lens_render_chat("~").split("~")[0])) - 1
        experts = {"MoEExperts": comfy.ops.mixed_precision_ops({}, torch.float32).MoEExperts}
        options["custom_operations"] = type("Operations", (comfy.ops.manual_cast,), experts)
        return {"tokenizer_json": qwen.to_str().encode()}
    if family in ("Lumina", "NetaYume", "PixelDiT"):
        return {"spiece_model": _sentencepiece()}
    return {"tekken_model": _tekken()} if family == "Flux2" else {}


@cache
def _t5_table(shape):
    """T5 keeps its real width, so its table takes 500 MB. Every encoder has the same one."""
    return randomise(torch.nn.ParameterDict({"shared": torch.empty(shape)}))["shared"].data


def _randomise_encoder(encoder):
    tables = [part.shared for part in encoder.modules() if hasattr(part, "shared")]
    for table in tables:
        table.weight.data = torch.empty(1, 1)
    randomise(encoder)
    for table in tables:
        table.weight.data = _t5_table((table.num_embeddings, table.embedding_dim))


def tiny_clip(family, t5=True, clips=True):
    _need(family)
    return _clip(_SAME_ENCODER.get(family, family), t5, clips)


@cache
@torch.inference_mode()
def _clip(family, t5, clips):
    small = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    options = {f"clip_{name}_model_config": small | {"num_hidden_layers": 3} for name in "lgh"}
    t5_config = {"num_layers": 1, "d_ff": 16, "num_heads": 1}
    t5_config |= {"d_model": WIDTH} if family == "Cosmos" else {}
    options |= {"t5xxl_model_config": t5_config, "pile_t5xl_model_config": t5_config}
    small |= {"num_key_value_heads": 1}
    for name in ("qwen3_4b", "qwen3vl_4b", "qwen3vl_8b", "qwen25_7b", "mistral3_24b"):
        options[f"{name}_model_config"] = small
    for name in ("qwen3_06b", "qwen25_3b", "gemma2_2b", "gemma3_4b", "llama"):
        options[f"{name}_model_config"] = small | {"num_hidden_layers": 3}
    options["gpt_oss_config"] = small | {"num_local_experts": 4, "num_hidden_layers": 4}
    options["selected_layers"] = range(4)
    data = _vocabulary(family, options)
    with ExitStack() as stack:
        # Text encoders that can also see carry an image encoder.
        eyes = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
        module = "comfy.text_encoders.qwen_vl"
        stack.enter_context(_shrunk(module, "Qwen2VLVisionTransformer", **eyes, num_layers=1))
        if hasattr(comfy.supported_models, "Krea2"):
            eyes |= {"depth": 1, "deepstack_visual_indexes": [0]}
            table = dict.fromkeys(["qwen3vl_4b", "qwen3vl_8b"], eyes)
            stack.enter_context(
                mock.patch.dict("comfy.text_encoders.qwen3vl.QWEN3VL_VISION", table)
            )
        if family == "MOSS":
            sizes = small | {"num_hidden_layers": 4, "linear_num_value_heads": 16, "vision": eyes}
            table = {"qwen35_9b": sizes}
            stack.enter_context(mock.patch.dict("comfy.text_encoders.qwen35.QWEN35_MODELS", table))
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
    for layer in clip.cond_stage_model.modules():
        if type(layer).__name__ == "MoEExperts":  # which get their weight only from a file
            layer.weight = torch.nn.Parameter(torch.empty(layer._orig_shape), requires_grad=False)
    _randomise_encoder(clip.cond_stage_model)
    return clip
