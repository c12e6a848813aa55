"""Sampling with the model's calls on PyTorch's meta device, which has shapes but no values.

Any machine can so count the operations of a full-size model, and the waits for its device.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import comfy.model_management
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from ..binding.host.attention.kernels import Kernels
from ..binding.host.sampling.run import Run
from ..binding.methods import sharing

META = torch.device("meta")
_ASKS = ("_local_scalar_dense", "item", "is_nonzero", "equal")
_aten = torch.ops.aten
_FORMULAS = flop_registry | {
    _aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[
        _aten._scaled_dot_product_flash_attention
    ]
}


class Counter(TorchDispatchMode):
    """Every value that is asked of the meta device is 1."""

    operations = 0  # of matrix products, convolutions and attention
    waits = 0  # for a value, or for a copy to the device, which PyTorch waits for too

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.split(".")[0], kwargs or {}
        given = tree_leaves((args, kwargs))
        devices = {x.device for x in given if torch.is_tensor(x) and (x.ndim or x.is_meta)}
        devices |= {x for x in given if isinstance(x, torch.device)}
        if META not in devices:
            return func(*args, **kwargs)
        if name in _ASKS:
            self.waits += 1
            return 1.0
        if len(devices) > 1:
            self.waits += 1
            args = tree_map_only(Tensor, _with_values, args)
        elif func.overloadpacket not in _FORMULAS:
            with self:  # inference mode hands over a linear layer whole
                if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
        out = func(*args, **kwargs)
        if formula := _FORMULAS.get(func.overloadpacket):
            self.operations += formula(*args, **kwargs, out_val=out)
        return out


def _with_values(x: Tensor) -> Tensor:
    return torch.ones(x.shape, dtype=x.dtype) if x.is_meta else x


def on_meta(apply_model: Callable[..., Tensor], call: dict[str, Any]) -> Tensor:
    """The model function wrapper for a model whose network is on the meta device."""
    moved = tree_map_only(Tensor, lambda x: x.to(META), call)
    apply_model(moved["input"], moved["timestep"], **moved["c"])
    return torch.zeros_like(call["input"])


@contextmanager
def weightless() -> Iterator[Counter]:
    """The sampler stays on the CPU. The pack acts as it does on a large NVIDIA card."""
    contexts = sharing.contexts
    with (
        mock.patch.object(comfy.model_management, "load_models_gpu"),
        mock.patch.object(Run, "device", META),
        mock.patch.object(sharing, "contexts", lambda *a: [x.to(META) for x in contexts(*a)]),
        mock.patch.object(Kernels, "has_totals", side_effect=lambda _: not torch.is_grad_enabled()),
        mock.patch.object(comfy.model_management, "get_free_memory", return_value=2**36),
        Counter() as counter,
    ):
        yield counter
