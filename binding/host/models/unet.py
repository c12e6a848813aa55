"""The host's UNet, whose image positions attend to the text in a layer of its own."""

from collections.abc import Iterator
from typing import Any

from comfy.ldm.modules.attention import BasicTransformerBlock, SpatialTransformer
from comfy.ldm.modules.diffusionmodules.openaimodel import Downsample, ResBlock, UNetModel, Upsample
from torch import nn

from ...guidance.maps import Layout
from ..types import Options
from .architecture import (
    Architecture,
    Block,
    Inputs,
    Site,
    block_names,
)


class UNet(Architecture):
    is_cross = takes_other_text = patches_values = True

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self._stages: dict[str, Any] = {
            "input": network.input_blocks,
            "middle": [network.middle_block or nn.Sequential()],
            "output": network.output_blocks,
        }
        self.sites = [
            Site(stage, index, depth, transformer.attn2)
            for stage, blocks in self._stages.items()
            for index, block in enumerate(blocks)
            for layer in block
            if isinstance(layer, SpatialTransformer)
            for depth, transformer in enumerate(layer.transformer_blocks)
        ]
        # The coarsest maps on either side of the middle: SD1.5's 16 x 16.
        density = {getattr(b.module, "attn2", None): b.density for b in self.blocks()}
        sides = [site for site in self.sites if site.stage != "middle"] or self.sites
        coarsest = min(density[site.module] for site in sides)
        self.default_layers = ", ".join(
            block_names(site for site in sides if density[site.module] == coarsest)
        )

    @staticmethod
    def fits(network: nn.Module) -> bool:
        return isinstance(network, UNetModel) and any(
            isinstance(module, SpatialTransformer) for module in network.modules()
        )

    def layout(self, inputs: Inputs, options: Options) -> Layout:
        height, width = options["activations_shape"][-2:]
        return Layout((height, width), inputs.tokens)

    def blocks(self) -> Iterator[Block]:
        density = 1.0
        for block in (block for blocks in self._stages.values() for block in blocks):
            for module in block.modules():
                if isinstance(module, (Downsample, Upsample)):
                    density *= 4 if isinstance(module, Upsample) else 0.25
                elif isinstance(module, (ResBlock, BasicTransformerBlock)):
                    yield Block(module, density)

    def replaced(self, site: Site, options: Options) -> Any:
        slots = options.get("patches_replace", {}).get("attn2", {})
        return slots.get((site.stage, site.index, site.depth), slots.get((site.stage, site.index)))

    def replace(self, site: Site, options: Options, function: Any) -> None:
        options["patches_replace"]["attn2"][site.stage, site.index, site.depth] = function
