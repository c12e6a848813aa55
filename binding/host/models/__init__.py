"""The kinds of network, one file each, and the table of families."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ...errors import BindingError
from ..types import Patcher
from .architecture import Architecture, compute_dtype
from .cross import Cross
from .joint import Joint
from .unet import UNet

KINDS: tuple[type[Architecture], ...] = (UNet, Joint, Cross)
# Their networks are of a supported class, but read learnt queries, or no text at all.
_WITHOUT_WORDS = ("MingImage", "KandinskyImageSR")


def architecture_of(model: Patcher) -> Architecture:
    """For a MODEL, or the host's model inside one."""
    model = getattr(model, "model", model)
    name = type(model.model_config).__name__
    for kind in KINDS:
        if name not in _WITHOUT_WORDS and kind.fits(model.diffusion_model):
            return kind(model.diffusion_model)
    raise BindingError(
        f"Semantic Binding does not support the {name} architecture. "
        "Sample this model with CLIP Text Encode and the stock KSampler, or load one of those in "
        "the pack's docs/models.md."
    )


def contexts(
    model: Patcher, architecture: Architecture, texts: Iterable[Sequence[Any]]
) -> list[Tensor]:
    """Pairs of an encoded text and its dict, as a loaded model's sites would read them.

    There are none for a model whose sites read only the sampler's text.
    """
    if not architecture.takes_other_text:
        return []
    like = (model.load_device, compute_dtype(model.model))
    return [architecture.context(text.to(*like), extra) for text, extra in texts]
