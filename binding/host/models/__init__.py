"""The kinds of network, one file each, and the table of families."""

from ...errors import BindingError
from ..types import Patcher
from .architecture import Architecture
from .joint import Joint
from .unet import UNet

KINDS: tuple[type[Architecture], ...] = (UNet, Joint)


def architecture_of(model: Patcher) -> Architecture:
    """For a MODEL, or the host's model inside one."""
    model = getattr(model, "model", model)
    for kind in KINDS:
        if kind.fits(model.diffusion_model):
            return kind(model.diffusion_model)
    raise BindingError(
        f"Semantic Binding does not support the {type(model.model_config).__name__} architecture. "
        "Load a model of the kind of SD1.5, SD2, SDXL, SD3, Flux, Chroma, Z-Image, Qwen-Image or "
        "Krea 2. Or sample this one with CLIP Text Encode and the stock KSampler."
    )
