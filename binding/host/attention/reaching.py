"""Making sure that a model call reaches its taps, whatever else has been done to the network."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ..models.architecture import Architecture
from ..swap import swapped
from ..types import Options
from .kernels import OVERRIDE

_NAME = "transformer_options"


def replaced_methods(module: nn.Module) -> list[str]:
    """Those that another pack has set on this one module."""
    kind = type(module)
    return [name for name in vars(module) if isinstance(getattr(kind, name, None), FunctionType)]


@contextmanager
def reachable(architecture: Architecture, options: Options) -> Iterator[None]:
    """Packs such as TeaCache swap in a copy of an old loop over the blocks, which passes none.

    Only the attention override is handed on. The other patches stay off, as they are in stock.
    """
    with ExitStack() as stack:
        if hasattr(torch.compiler, "set_stance"):  # a compiled model would compile anew each call
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if replaced_methods(architecture.network) and OVERRIDE in options:
            own = {OVERRIDE: options[OVERRIDE]}
            for module in (site.module for site in architecture.sites):
                if _NAME in inspect.signature(type(module).forward).parameters:
                    forward = partial(_with_options, module.forward, own)
                    stack.enter_context(swapped(vars(module), "forward", forward))
        yield


def uncached(network: nn.Module) -> AbstractContextManager[None]:
    """Qwen-Image 2.1 would run its text and references apart, once, and keep their keys."""
    return swapped(vars(network), "prefix_cache_enabled", False)


def _with_options(forward: Callable[..., Any], own: Options, /, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(value, dict) for value in args):
        kwargs[_NAME] = own | (kwargs.get(_NAME) or {})
    return forward(*args, **kwargs)
