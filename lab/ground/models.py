"""The proving-ground models, built from ComfyUI's own classes. They work on pixels."""

import math
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import comfy.latent_formats
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.model_sampling
import comfy.ops
import comfy.sd
import comfy.sd1_clip
import comfy.supported_models_base
import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.text_encoders import pixart_t5
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from . import characters, counts, scenes

WEIGHTS = Path(__file__).parent / "weights"
PATCH = 4
TEXT_WIDTH = 64
T5 = "google/flan-t5-small"
_T5_SIZES = {"d_model": 512, "d_ff": 1024, "num_heads": 6, "num_layers": 8}


@dataclass(frozen=True)
class Recipe:
    world: ModuleType  # `scenes`, `counts` or `characters`
    joint: bool  # an MMDiT; otherwise a UNet
    grounded: bool  # trained to point each word's attention at its object
    tokens: int = 77  # in joint attention every padding token costs as much as an image position
    steps: int = 4000  # of training
    t5: bool = False  # a frozen real text encoder, in place of one that is trained with the model
    true_captions: bool = False
    seed: int = 0

    @property
    def layers(self) -> str:
        """Where the grounding loss acts."""
        return "block.1-2" if self.joint else "input.1, output.2"

    @property
    def text_width(self) -> int:
        return _T5_SIZES["d_model"] if self.t5 else TEXT_WIDTH


RECIPES = {
    "unet_grounded": Recipe(scenes, joint=False, grounded=True),
    "unet": Recipe(scenes, joint=False, grounded=False),
    "mmdit": Recipe(scenes, joint=True, grounded=True, tokens=16, steps=5000),
    "counts_unet": Recipe(counts, joint=False, grounded=True, tokens=16, steps=3000),
    "counts_mmdit": Recipe(counts, joint=True, grounded=True, tokens=16, steps=3000),
    "characters_unet": Recipe(characters, joint=False, grounded=True, steps=5000),
    "characters_mmdit": Recipe(characters, joint=True, grounded=True, tokens=40, steps=5000),
    "characters_t5": Recipe(characters, joint=False, grounded=False, tokens=56, t5=True),
    "characters_true": Recipe(characters, joint=False, grounded=True, true_captions=True),
    # Trained after the defaults of the regions were fixed. Never tune on it.
    "characters_late": Recipe(characters, joint=False, grounded=False, seed=1),
}


class Pixels(comfy.latent_formats.LatentFormat):
    latent_channels = 3
    latent_rgb_factors: ClassVar = torch.eye(3).tolist()


class Config(comfy.supported_models_base.BASE):
    latent_format = Pixels
    unet_extra_config: ClassVar[dict[str, Any]] = {}
    sampling_settings: ClassVar = {"shift": 3.0}


class PatchedUNet(UNetModel):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return F.pixel_shuffle(super().forward(F.pixel_unshuffle(x, PATCH), *args, **kwargs), PATCH)


class MixNeighbours(nn.Module):
    """A depthwise convolution over a square grid of image tokens, then GELU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = comfy.ops.disable_weight_init.Conv2d(width, width, 3, padding=1, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        grid = x.unflatten(1, (math.isqrt(x.shape[1]), -1)).movedim(-1, 1)
        return F.gelu(self.mix(grid).movedim(1, -1).flatten(1, 2))


class CleanImageSampling(comfy.model_sampling.ModelSamplingDiscrete, comfy.model_sampling.X0):
    """Stable Diffusion's sigmas and input scaling, for a model that predicts the clean image."""


class CleanImageFlow(comfy.model_sampling.ModelSamplingDiscreteFlow, comfy.model_sampling.CONST):
    """SD3's flow schedule, for a model that predicts the clean image."""

    calculate_denoised = comfy.model_sampling.X0.calculate_denoised


class SmallVocabulary(nn.Embedding):
    """Rows for the few CLIP ids in use; every other id shares row 0."""

    rows: Tensor

    def __init__(self, ids: list[int]) -> None:
        super().__init__(len(ids) + 1, TEXT_WIDTH)
        self.register_buffer("rows", torch.zeros(max(ids) + 1, dtype=torch.long), persistent=False)
        self.rows[ids] = torch.arange(1, len(ids) + 1)

    def forward(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return F.embedding(
            self.rows.to(input.device)[input], self.weight.to(input.device, out_dtype)
        )


def build_model(recipe: Recipe) -> Any:
    """An untrained host BaseModel."""
    if recipe.joint:
        embedder = {"in_features": recipe.text_width, "out_features": 128}
        config: dict[str, Any] = {
            "input_size": None,
            "patch_size": PATCH,
            "in_channels": 3,
            "depth": 2,
            "num_blocks": 4,
            "mlp_ratio": 1.5,
            "qk_norm": "rms",
            "num_patches": 64,
            "pos_embed_max_size": 8,
            "context_embedder_config": {"target": "torch.nn.Linear", "params": embedder},
        }
        model = comfy.model_base.SD3(Config({**config, "dtype": torch.float32}))
        # So small a transformer does not learn which patches are neighbours. Convolutions do.
        stem = comfy.ops.disable_weight_init.Conv2d(3, 128, 3 * PATCH, PATCH, PATCH)
        model.diffusion_model.x_embedder.proj = stem
        for block in model.diffusion_model.joint_blocks:
            block.x_block.mlp.act = MixNeighbours(block.x_block.mlp.fc1.out_features)
        model.model_sampling = CleanImageFlow(model.model_config)
        return model
    config = {
        "image_size": None,
        "in_channels": 3 * PATCH**2,
        "out_channels": 3 * PATCH**2,
        "model_channels": 64,
        "channel_mult": [1, 1],
        "num_res_blocks": [1, 1],
        "transformer_depth": [1, 0],
        "transformer_depth_middle": 1,
        "transformer_depth_output": [1, 1, 0, 0],
        "num_heads": 4,
        "use_spatial_transformer": True,
        "use_linear_in_transformer": True,
        "context_dim": recipe.text_width,
    }
    model = comfy.model_base.BaseModel(
        Config({**config, "dtype": torch.float32}), unet_model=PatchedUNet
    )
    model.model_sampling = CleanImageSampling()
    return model


def build_clip(recipe: Recipe) -> Any:
    """An untrained host CLIP: the real tokenizer and a one-layer text encoder."""
    if recipe.t5:
        return _pretrained_t5(recipe.tokens)
    sizes = {
        "hidden_size": TEXT_WIDTH,
        "intermediate_size": 2 * TEXT_WIDTH,
        "num_attention_heads": 4,
        "num_hidden_layers": 1,
        "max_position_embeddings": recipe.tokens,
    }
    clip = comfy.sd.CLIP(
        comfy.supported_models_base.ClipTarget(
            comfy.sd1_clip.SD1Tokenizer, comfy.sd1_clip.SD1ClipModel
        ),
        tokenizer_data={"clip_l_max_length": recipe.tokens},
        model_options={"clip_l_model_config": sizes, "dtype": torch.float32},
    )
    ids = clip.tokenizer.clip_l.tokenizer(" ".join(recipe.world.WORDS))["input_ids"]
    text_encoder(clip).set_input_embeddings(SmallVocabulary(ids))
    return clip


def _pretrained_t5(tokens: int) -> Any:
    clip = comfy.sd.CLIP(
        comfy.supported_models_base.ClipTarget(pixart_t5.PixArtTokenizer, pixart_t5.PixArtT5XXL),
        tokenizer_data={"t5xxl_min_length": tokens},
        model_options={"t5xxl_model_config": _T5_SIZES, "dtype": torch.float32},
    )
    encoder = clip.cond_stage_model.t5xxl.transformer
    weights = load_file(hf_hub_download(T5, "model.safetensors"))
    encoder.load_state_dict({key: weights[key] for key in encoder.state_dict()})
    return clip


def text_encoder(clip: Any) -> Any:
    return clip.cond_stage_model.clip_l.transformer


def trainable(recipe: Recipe, model: Any, clip: Any) -> nn.Module:
    """What a weights file holds."""
    text = nn.Identity() if recipe.t5 else text_encoder(clip)
    return nn.ModuleDict({"image": model.diffusion_model, "text": text})


def load(name: str) -> tuple[Any, Any, Any]:
    """The host's MODEL, CLIP and VAE for a trained model."""
    recipe = RECIPES[name]
    model, clip = build_model(recipe), build_clip(recipe)
    trainable(recipe, model, clip).load_state_dict(load_file(WEIGHTS / f"{name}.safetensors"))
    patcher = comfy.model_patcher.ModelPatcher(
        model,
        load_device=comfy.model_management.get_torch_device(),
        offload_device=comfy.model_management.unet_offload_device(),
    )
    return patcher, clip, comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)})
