"""An attention with a backward, of the kind that the host has chosen for this device."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import comfy.ldm.modules.attention as host
import comfy.model_management
import torch
from torch import Tensor

from ...guidance.maps import additive
from ..attention.kernels import Backend
from ..swap import swapped
from .weights import recomputed

_LOGITS = 2**25  # of one slice of the queries


@host.wrap_attn
@wraps(host.attention_basic)
def _sliced(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any = None, **more: Any) -> Tensor:
    # The host's plain attention, which upcasts where it must. No slice keeps its logits.
    mask, rows = additive(mask, q.dtype), max(_LOGITS // (len(q) * heads * k.shape[-2]), 1)
    attend, parts = partial(host.attention_basic, **more), []
    for start in range(0, q.shape[-2], rows):
        own = slice(start, start + rows)
        part = mask if mask is None or mask.shape[-2] == 1 else mask[:, :, own]
        parts.append(recomputed(attend, q[..., own, :], k, v, heads, part))
    return torch.cat(parts, -2)


def differentiable_backend() -> Backend:
    """On a Mac and on older Radeons, PyTorch's attention keeps all logits, and may overflow."""
    fused = comfy.model_management.pytorch_attention_enabled()
    return host.attention_pytorch if fused else _sliced


@contextmanager
def everywhere(backend: Backend) -> Iterator[None]:
    """Also for the ControlNets and adapters that call the host's attention without the options."""
    with ExitStack() as stack:
        if (usual := host.optimized_attention) is not backend:
            for names in [getattr(module, "__dict__", {}) for module in [*sys.modules.values()]]:
                for name in ("optimized_attention", "optimized_attention_masked"):
                    if names.get(name) is usual:
                        stack.enter_context(swapped(names, name, backend))
        yield
