"""Texts that cross-attention reads beside the sampler's."""

from collections.abc import Hashable

import comfy.model_management
import torch
from torch import Tensor

from .attending import Attention, Keys

# Kept keys and values save projections, and on a full card the streaming of their weights.
_KEPT_BYTES, _OF_FREE_MEMORY = 2**27, 1 / 8  # whichever is more


class OtherTexts:
    """For one run."""

    def __init__(self, texts: list[Tensor], device: torch.device) -> None:
        """Each is (1, t, C)."""
        self._joined, self._lengths = torch.cat(texts, 1), [text.shape[1] for text in texts]
        self._kept: dict[Hashable, Keys] = {}
        free = comfy.model_management.get_free_memory(device)
        self._room = max(_KEPT_BYTES, _OF_FREE_MEMORY * free)

    def keys(self, attention: Attention, is_steady: bool) -> Keys:
        """`is_steady` says that the site's weights are the same at every step."""
        place = attention.site.module, attention.is_paired
        is_steady &= not torch.is_grad_enabled()  # autograd refuses what sampling has made
        if is_steady and place in self._kept:
            return self._kept[place]
        k, v = (attention.projected(self._joined, layer) for layer in ("to_k", "to_v"))
        keys = [*zip(k.split(self._lengths, 2), v.split(self._lengths, 2), strict=True)]
        if is_steady and (size := k.nbytes + v.nbytes) <= self._room:
            self._kept[place], self._room = keys, self._room - size
        return keys
