"""Transformers with one attention over the text, then the image, then any reference images."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ...guidance.maps import Layout
from ..types import Options
from .architecture import KEPT_BY_TRANSFORMER, Architecture, Block, Inputs, Site

_FLUX = {"block": "double_blocks", "single": "single_blocks"}
# By the host's class, or one that a network derives from: each stage's list of blocks.
# Classes are named, since older hosts do not have them all.
_STAGES = {
    "comfy.ldm.modules.diffusionmodules.mmdit.MMDiT": {"block": "joint_blocks"},
    "comfy.ldm.flux.model.Flux": _FLUX,
    "comfy.ldm.chroma.model.Chroma": _FLUX,
    "comfy.ldm.lumina.model.NextDiT": {"block": "layers"},
    "comfy.ldm.qwen_image.model.QwenImageTransformer2DModel": {"block": "transformer_blocks"},
    "comfy.ldm.krea2.model.SingleStreamDiT": {"block": "blocks"},
}
_TEXT_TOKENS = 512


def _stages(network: nn.Module) -> dict[str, str]:
    names = (f"{kind.__module__}.{kind.__name__}" for kind in type(network).__mro__)
    return next((_STAGES[name] for name in names if name in _STAGES), {})


class Joint(Architecture):
    is_cross = False

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self._patch = int(getattr(network, "patch_size", None) or network.patch)
        self.sites = [
            Site(stage, index, 0, block, named_only=stage != "block")
            for stage, name in _stages(network).items()
            for index, block in enumerate(getattr(network, name))
        ]
        count = sum(not site.named_only for site in self.sites)
        self.default_layers = f"block.{count // 4}-{count // 2}"

    @staticmethod
    def fits(network: nn.Module) -> bool:
        return bool(_stages(network))

    def layout(self, inputs: Inputs, options: Options) -> Layout:
        height, width = (-(-side // self._patch) for side in inputs.size)
        multiple = getattr(self.network, "pad_tokens_multiple", None) or 1  # Z-Image pads both
        start, image = (n + -n % multiple for n in (inputs.tokens, height * width))
        is_open = inputs.has_references and multiple == 1
        return Layout((height, width), inputs.tokens, start, start + image, is_open)

    def blocks(self) -> Iterator[Block]:
        for site in self.sites:
            widths = [m.in_features for m in site.module.modules() if hasattr(m, "in_features")]
            width = max(widths, key=widths.count)
            yield Block(site.module, self._patch**-2, _TEXT_TOKENS, width, KEPT_BY_TRANSFORMER)
