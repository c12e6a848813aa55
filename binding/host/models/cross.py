"""Transformers whose image positions attend to the text in a layer of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...guidance.maps import Layout, split_heads
from ..types import Options
from .architecture import Inputs, Projection, Site, row_for
from .transformer import Transformer


class _Network(NamedTuple):
    blocks: str
    attention: str
    patch: str
    takes_other_text: bool


_NETWORKS = {
    "cosmos.predict2.MiniTrainDIT": _Network("blocks", "cross_attn", "patch_spatial", True),
    # Its text runs through blocks of its own at every step.
    "kandinsky5.model.Kandinsky5": _Network(
        "visual_transformer_blocks", "cross_attention", "patch_size", False
    ),
}


@dataclass(frozen=True, eq=False)
class _Site(Site):
    def project(self, text: Tensor, layer: Projection, width: int) -> Tensor:
        if layer == "to_v":
            return split_heads(self.module.v_proj(text), width)
        return self.module.k_norm(split_heads(self.module.k_proj(text), width))


class Cross(Transformer):
    is_cross = True

    def __init__(self, network: Any) -> None:
        row = row_for(network, _NETWORKS)
        assert row is not None
        super().__init__(network, {"block": row.blocks}, row.patch)
        self.takes_other_text = row.takes_other_text
        self.sites = [
            _Site(stage, index, 0, getattr(block, row.attention))
            for stage, index, block in self._blocks
        ]

    @staticmethod
    def fits(network: nn.Module) -> bool:
        return row_for(network, _NETWORKS) is not None

    def context(self, text: Tensor, extra: Mapping[str, Any]) -> Tensor:
        """Anima has the last part of its text encoder in the model."""
        if "t5xxl_ids" not in extra:
            return text
        ids, weights = extra["t5xxl_ids"].to(text.device), extra["t5xxl_weights"].to(text)
        return self.network.preprocess_text_embeds(text, ids[None], weights[None, :, None])

    def layout(self, inputs: Inputs, options: Options) -> Layout:
        return Layout(self.grid(inputs.size), inputs.tokens)
