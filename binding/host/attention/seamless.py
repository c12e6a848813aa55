"""Attention under the host's Seamless Tiling, which keeps the picture's queries from any override.

It rotates only the channels that the model's own positions use, so it can carry a bias in more.
"""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import comfy.ldm.modules.attention as host
from torch import Tensor

from ..swap import swapped
from ..types import Options
from .kernels import Backend

SEAMLESS = "seamless_tiling"
_ROUTE = "semantic_binding_seamless"


def routed(options: Options, route: Callable[..., Tensor]) -> AbstractContextManager[object]:
    """`route` gets each wrapping attention, as an override does, after a function that wraps."""
    if not options.get(SEAMLESS) or not hasattr(host, "torus_joint_attention"):
        return nullcontext()
    options[_ROUTE] = route
    return swapped(vars(host), "torus_joint_attention", _intercepted)


def _intercepted(backend: Backend, plain: Backend, layout: Any, *args: Any, **kwargs: Any) -> Any:
    torus = importlib.import_module("comfy.ldm.modules.torus").torus_joint_attention
    if (route := kwargs["transformer_options"].get(_ROUTE)) is None:  # another thread's call
        return torus(backend, plain, layout, *args, **kwargs)

    def wrapping(other: Backend | None, backend: Backend, *args: Any, **kwargs: Any) -> Tensor:
        """Another pack's override gets the text's queries alone, as it does from the host."""
        return torus(
            backend, partial(other, backend) if other else backend, layout, *args, **kwargs
        )

    return route(wrapping, backend, *args, _inside_attn_wrapper=True, **kwargs)
