"""The host's architectures with seeded random weights, for the tests and the speed benchmark."""

from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.supported_models
import torch
from comfy.ldm.flux.model import FluxParams
from torch import nn

Config = dict[str, Any]
_TABLES = ("embedding", "shared", "embed_tokens")

_UNET: Config = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 320,
    "use_spatial_transformer": True,
    "use_temporal_attention": False,
    "legacy": False,
    "adm_in_channels": None,
}
SD15 = _UNET | {
    "channel_mult": [1, 2, 4, 4],
    "context_dim": 768,
    "num_res_blocks": [2, 2, 2, 2],
    "transformer_depth": [1, 1, 1, 1, 1, 1, 0, 0],
    "transformer_depth_middle": 1,
    "transformer_depth_output": [1] * 9 + [0] * 3,
}
SDXL = _UNET | {
    "channel_mult": [1, 2, 4],
    "context_dim": 2048,
    "num_res_blocks": [2, 2, 2],
    "transformer_depth": [0, 0, 2, 2, 10, 10],
    "transformer_depth_middle": 10,
    "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10],
    "use_linear_in_transformer": True,
    "num_classes": "sequential",
    "adm_in_channels": 2816,
}
FLUX: Config = {
    "image_model": "flux",
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "vec_in_dim": 768,
    "context_in_dim": 4096,
    "hidden_size": 3072,
    "mlp_ratio": 4.0,
    "num_heads": 24,
    "depth": 19,
    "depth_single_blocks": 38,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "qkv_bias": True,
    "guidance_embed": True,
}
if "txt_ids_dims" in FluxParams.__dataclass_fields__:
    FLUX["txt_ids_dims"] = []
Z_IMAGE: Config = {
    "image_model": "lumina2",
    "in_channels": 16,
    "dim": 3840,
    "n_layers": 30,
    "n_heads": 30,
    "n_kv_heads": 30,
    "qk_norm": True,
    "cap_feat_dim": 2560,
    "axes_dims": [32, 48, 48],
    "axes_lens": [1536, 512, 512],
    "rope_theta": 256.0,
    "ffn_dim_multiplier": 8 / 3,
    "z_image_modulation": True,
    "time_scale": 1000.0,
    "pad_tokens_multiple": 32,
}


def mmdit(depth: int, **more: Any) -> Config:
    """SD3 Medium has depth 24."""
    params = {"in_features": 4096, "out_features": 64 * depth}
    return {
        "input_size": None,
        "patch_size": 2,
        "in_channels": 16,
        "pos_embed_max_size": 192,
        "num_patches": 192**2,
        "adm_in_channels": 2048,
        "depth": depth,
        "context_embedder_config": {"target": "torch.nn.Linear", "params": params},
        **more,
    }


def randomise(module: nn.Module) -> nn.Module:
    """Weights that keep activations near 1. Large ones repeat a pool, which is quicker."""
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(1_000_003, generator=generator)
    twice = pool.repeat(2)
    for name, tensor in module.state_dict().items():
        start = int(torch.randint(len(pool), (), generator=generator))
        values = twice[start : start + min(len(pool), tensor.numel())]
        if tensor.ndim < 2:
            values = 0.1 * values + name.endswith(("weight", "scale"))
        elif "_layer." in name or not any(table in name for table in _TABLES):
            values = values * tensor[0].numel() ** -0.5
        values = values.to(tensor.device)
        for part in tensor.view(-1).split(len(pool)):
            part.copy_(values[: len(part)])
    return module


def build(
    architecture: str,
    config: Config,
    operations: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
) -> Any:
    """A host MODEL. Call it under inference mode to get what a loader node gives."""
    model_config = getattr(comfy.supported_models, architecture)(config)
    model_config.unet_config |= config
    model_config.set_inference_dtype(dtype, None)
    model_config.custom_operations = operations
    model = model_config.get_model({}, device=device)
    randomise(model.diffusion_model)
    devices = (
        comfy.model_management.get_torch_device(),
        device or comfy.model_management.unet_offload_device(),
    )
    return comfy.model_patcher.ModelPatcher(model, *devices)
