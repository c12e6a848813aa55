"""Transformers with one attention over the text, the image and any reference images."""

import math
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...guidance.maps import Layout
from ..types import Options
from .architecture import Inputs, Site, row_for
from .transformer import Transformer


class _Order(Enum):
    TEXT_IMAGE_REFERENCES = auto()
    TEXT_REFERENCES_IMAGE = auto()
    IMAGE_REFERENCES_TEXT = auto()
    IMAGE_TEXT_REFERENCES = auto()
    CAUSAL = auto()  # the text with the references set into it, and then the image


class _Network(NamedTuple):
    stages: Mapping[str, str]
    order: _Order = _Order.TEXT_IMAGE_REFERENCES
    patch: str | None = "patch_size"


_FLUX = _Network({"block": "double_blocks", "single": "single_blocks"})
_LAYERS, _BLOCKS = {"block": "layers"}, {"block": "transformer_blocks"}
_IMAGE_LAST, _TEXT_LAST = _Order.TEXT_REFERENCES_IMAGE, _Order.IMAGE_REFERENCES_TEXT
_ASSISTANTS_TURN = 3  # tokens, which Ideogram 4.6 drops from a text that references follow
_NETWORKS = {
    "modules.diffusionmodules.mmdit.MMDiT": _Network({"block": "joint_blocks"}),
    "flux.model.Flux": _FLUX,
    "chroma.model.Chroma": _FLUX,
    "flux3.model.Flux3": _Network({"block": "single_blocks"}, _TEXT_LAST, None),
    "lumina.model.NextDiT": _Network(_LAYERS, _IMAGE_LAST),
    "qwen_image.model.QwenImageTransformer2DModel": _Network(_BLOCKS),
    "qwen_image21.model.QwenImage21Transformer2DModel": _Network(_BLOCKS, _Order.CAUSAL, None),
    "krea2.model.SingleStreamDiT": _Network({"block": "blocks"}, patch="patch"),
    "mage_flow.model.MageFlowTransformer2DModel": _Network(_BLOCKS),
    "aura.mmdit.MMDiT": _Network({"double": "double_layers", "block": "single_layers"}),
    "ideogram4.model.Ideogram4Transformer2DModel": _Network(_LAYERS, _IMAGE_LAST, None),
    "moss_image.model.MOSSImage": _Network(_LAYERS, _Order.IMAGE_TEXT_REFERENCES, None),
    "pixeldit.model.PixDiT_T2I": _Network({"block": "patch_blocks"}),
    "omnigen.omnigen2.OmniGen2Transformer2DModel": _Network(_LAYERS, _IMAGE_LAST),
    "boogu.model.BooguTransformer2DModel": _Network(
        {"double": "double_stream_layers", "block": "single_stream_layers"}, _IMAGE_LAST
    ),
    "hidream.model.HiDreamImageTransformer2DModel": _Network(
        {"block": "double_stream_blocks", "single": "single_stream_blocks"}, _TEXT_LAST
    ),
    "lens.model.LensTransformer2DModel": _Network(_BLOCKS, _TEXT_LAST, None),
    "joyimage.model.JoyImageTransformer3DModel": _Network({"block": "double_blocks"}, _TEXT_LAST),
}


def _style_tokens(options: Options) -> int:
    """Those that USO Style Reference puts before the text, in three sets."""
    patches = options.get("patches", {}).get("post_input", ())
    models = [patch.model_patch.model for patch in patches if hasattr(patch, "model_patch")]
    layers = [m.high_embedding_linear[0] for m in models if hasattr(m, "high_embedding_linear")]
    return 3 * sum(layer.out_features for layer in layers)


class Joint(Transformer):
    is_cross = False

    def __init__(self, network: Any) -> None:
        row = row_for(network, _NETWORKS)
        assert row is not None
        super().__init__(network, row.stages, row.patch)
        self.sites = [
            Site(stage, index, 0, block, named_only=stage != self._main)
            for stage, index, block in self._blocks
        ]
        self._order = row.order
        self._multiple = getattr(network, "pad_tokens_multiple", None) or 1  # Z-Image pads all

    @staticmethod
    def fits(network: nn.Module) -> bool:
        return row_for(network, _NETWORKS) is not None

    def tokens(self, c: Mapping[str, Any]) -> int:
        if "txt_states" in c:  # Flux.3 runs its text's own blocks before sampling
            return int(c["txt_states"].shape[1])
        if c.get("ref_latents") and self._has("ref_latent_proj"):
            return super().tokens(c) - _ASSISTANTS_TURN
        llama = c.get("encoder_hidden_states_llama3")  # HiDream adds two layers of it to T5
        return super().tokens(c) + (0 if llama is None else 2 * llama.shape[2])

    def layout(self, inputs: Inputs, options: Options) -> Layout:
        grid, tokens, c = self.grid(inputs.size), inputs.tokens, inputs.c
        text, image = self._padded(tokens), self._padded(math.prod(grid))
        references = self._references(c)
        if self._order is _Order.IMAGE_TEXT_REFERENCES:
            return Layout(grid, tokens, 0, image + text, sum(references), image)
        if self._order is _Order.TEXT_IMAGE_REFERENCES:
            at = self.network.register_tokens.shape[1] if self._has("register_tokens") else 0
            at += _style_tokens(options)
            return Layout(grid, tokens, at + text, at + text + image, sum(references), at)
        length = text + sum(references) + image
        if self._order is _TEXT_LAST:
            return Layout(grid, tokens, 0, length, text_at=length - text)
        if self._order is _Order.CAUSAL:
            slots = list(zip(c.get("image_slots") or (), references, strict=False))
            each = [at + sum(size for slot, size in slots if slot <= at) for at in range(tokens)]
            return Layout(grid, tokens, 0, length, text_at=each if slots else 0, is_causal=True)
        before, after = self._captions(c, len(references))
        length += before + after
        return Layout(grid, tokens, length - image, length, text_at=before)

    def is_prelude(self, inputs: Inputs, keys: Tensor) -> bool:
        if self._order is not _Order.CAUSAL:
            return False
        layout = self.layout(inputs, {})
        return keys.shape[1] <= layout.lengths[1] - layout.lengths[0]

    def _references(self, c: Mapping[str, Any]) -> list[int]:
        """The tokens of each reference image."""
        if "ref_kv" in c:  # MOSS has made keys of them all before sampling
            return [c["ref_kv"].shape[3]]
        sizes = c.get("ref_shapes") or [latent.shape[2:] for latent in c.get("ref_latents") or ()]
        if hasattr(self.network, "ref_latent_proj"):  # Ideogram 4.6 halves them; 4 ignores them
            halved = [math.prod(-(-side // 2) for side in size) for size in sizes]
            return halved if self._has("ref_latent_proj") else []
        return [self._padded(math.prod((*size[:-2], *self.grid(size)))) for size in sizes]

    def _captions(self, c: Mapping[str, Any], references: int) -> tuple[int, int]:
        """The tokens that Z-Image puts before and after the text, to go with reference images."""
        if not references or not self._has("cap_pad_token"):
            return 0, 0
        texts = [text.shape[1] for text in c.get("ref_contexts", ())]
        before, after = (texts + [1] * references)[:references], texts[references:]
        if self._has("siglip_embedder"):
            seen = [math.prod(features.shape[1:3]) for features in c.get("siglip_feats", ())]
            after += [*(seen + [1] * references)[:references], 1]
        return sum(map(self._padded, before)), sum(map(self._padded, after))

    def _has(self, part: str) -> bool:
        return getattr(self.network, part, None) is not None

    def _padded(self, count: int) -> int:
        return count + -count % self._multiple
