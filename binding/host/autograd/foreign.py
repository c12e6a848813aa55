"""Running other packs' model patches inside the gradient pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules.attention import attention_pytorch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_map_only

from ..refusal import NoGradient


class _OrdinaryTensors(TorchFunctionMode):
    """Copies the inference tensors that an operation would have to save for its backward."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (args, kwargs or {})
        if torch.is_grad_enabled() and tree_any_only(Tensor, lambda t: t.requires_grad, given):
            given = tree_map_only(Tensor, _ordinary, given)
        return func(*given[0], **given[1])


def _ordinary(x: Tensor) -> Tensor:
    return x.detach().clone() if x.is_inference() else x


def call_foreign(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call code that may hold inference tensors. Only such code pays for the interception."""
    with _OrdinaryTensors():
        return function(*args, **kwargs)


def adapted(options: dict[str, Any]) -> dict[str, Any]:
    """A private copy of transformer options, whose patches and wrappers can be differentiated."""

    def each(functions: list[Any]) -> list[Any]:
        return [partial(call_foreign, function) for function in functions]

    replacements = options.get("patches_replace", {})
    return options | {
        "patches": {kind: each(found) for kind, found in options.get("patches", {}).items()},
        "patches_replace": {
            kind: {key: partial(_replace, kind, key, function) for key, function in slots.items()}
            for kind, slots in replacements.items()
        },
        "wrappers": {
            kind: {key: each(found) for key, found in keyed.items()}
            for kind, keyed in options.get("wrappers", {}).items()
        },
    }


def _replace(kind: str, key: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    out = call_foreign(function, *args, **kwargs)
    if isinstance(out, Tensor) and args[0].requires_grad and not out.requires_grad:
        raise NoGradient(
            f"the {kind} patch on {key} uses an attention back end with no backward",
            "Start ComfyUI with --use-pytorch-cross-attention, or remove that patch.",
        )
    return out


class ChainedAttention:
    """Another pack's attention override over PyTorch's attention, unless it has no backward."""

    def __init__(self, override: Callable[..., Tensor]) -> None:
        self._call = partial(call_foreign, override, attention_pytorch)
        self._has_backward: bool | None = None

    def __call__(self, _backend: Any, q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if q.requires_grad and self._has_backward is None:
            self._has_backward = self._probe(q.detach().requires_grad_(), args, kwargs)
        if self._has_backward or not q.requires_grad:
            out: Tensor = self._call(q, *args, **kwargs)
            if out.requires_grad or not q.requires_grad:
                return out
        return attention_pytorch(q, *args, **kwargs)

    def _probe(self, q: Tensor, args: Any, kwargs: Any) -> bool:
        # The hooks keep this side calculation out of any checkpoint around it.
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
            try:
                torch.autograd.grad(self._call(q, *args, **kwargs).sum(), q)
            except torch.cuda.OutOfMemoryError:
                raise
            except RuntimeError:
                return False
        return True
