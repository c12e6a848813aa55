"""Running other packs' model patches inside the gradient pass."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_map, tree_map_only

from ..attention.kernels import Backend
from ..refusal import NoGradient, is_out_of_memory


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


def _call_patch(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Patches overwrite what they have just read, so the backward pass keeps copies."""
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return call_foreign(function, *args, **kwargs)


def adapted(options: dict[str, Any]) -> dict[str, Any]:
    """A private copy of transformer options, whose patches and wrappers can be differentiated."""

    def each(call: Callable[..., Any], functions: list[Any]) -> list[Any]:
        def one(part: Any) -> Any:  # an entry may also pair a class of layers with a function
            return part if isinstance(part, type) else update_wrapper(partial(call, part), part)

        return tree_map(one, functions)

    patches, replacements = options.get("patches", {}), options.get("patches_replace", {})
    return options | {
        "patches": {kind: each(_call_patch, found) for kind, found in patches.items()},
        "patches_replace": {
            kind: {key: partial(_replace, kind, key, function) for key, function in slots.items()}
            for kind, slots in replacements.items()
        },
        "wrappers": {
            kind: {key: each(call_foreign, found) for key, found in keyed.items()}
            for kind, keyed in options.get("wrappers", {}).items()
        },
    }


def _replace(kind: str, key: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    out = call_foreign(function, *args, **kwargs)
    if isinstance(out, Tensor) and args[0].requires_grad and not out.requires_grad:
        raise NoGradient(
            f"the {kind} patch on {key} uses an attention with no backward",
            "Remove that patch.",
        )
    return out


class ChainedAttention:
    """Another pack's attention override over the pass's back end, unless it has no backward."""

    def __init__(self, override: Callable[..., Tensor], backend: Backend) -> None:
        self._call, self._backend = partial(call_foreign, override, backend), backend
        self._has_backward: bool | None = None

    def __call__(self, _backend: Any, q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if q.requires_grad and self._has_backward is None:
            self._has_backward = self._probe(q.detach().requires_grad_(), args, kwargs)
        if self._has_backward or not q.requires_grad:
            out: Tensor = self._call(q, *args, **kwargs)
            if out.requires_grad or not q.requires_grad:
                return out
        return self._backend(q, *args, **kwargs)

    def _probe(self, q: Tensor, args: Any, kwargs: Any) -> bool:
        # The hooks keep this side calculation out of any checkpoint around it.
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
            try:
                torch.autograd.grad(self._call(q, *args, **kwargs).sum(), q)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                return False
        return True
