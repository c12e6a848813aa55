"""Gradients through the host's layers, keeping none of their weights.

The host may evict a weight, or reuse its buffer, as soon as a layer has run. A backward pass
that kept it would be wrong with no error. So a linear or convolution layer runs exactly as it
does when sampling, and its backward asks the host for the weight again. A norm keeps a copy.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.ops
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input

from ..errors import BindingError

_STOCK = {
    getattr(operations, name)
    for operations in (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
    for name in ("Linear", "Conv2d")
}


def alias(x: Tensor) -> Tensor:
    """An ordinary tensor on the memory of an inference tensor, which autograd would refuse."""
    empty = torch.empty(0, dtype=x.dtype, device=x.device)
    return empty.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


@contextmanager
def borrowed(layer: Any, like: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
    """A layer's weight and bias, LoRA included. They are valid only inside the block."""
    with torch.inference_mode():  # the host writes into its own inference buffers
        weight, bias, token = comfy.ops.cast_bias_weight(layer, like, offloadable=True)
    try:
        with torch.inference_mode():
            dense = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight
        yield dense, bias
    finally:
        with torch.inference_mode():
            comfy.ops.uncast_bias_weight(layer, weight, bias, token)


def input_gradient(layer: Any, shape: torch.Size, gradient: Tensor) -> Tensor:
    """A linear or convolution layer's backward."""
    with torch.no_grad(), borrowed(layer, gradient) as (weight, _):
        if isinstance(layer, nn.Conv2d):
            geometry: Any = (layer.stride, layer.padding, layer.dilation, layer.groups)
            return conv2d_input(shape, weight, gradient, *geometry)
        scale = getattr(layer, "scale_weight", None)  # scaled fp8 applies this after the cast
        return gradient @ (weight if scale is None else weight * scale.to(weight))


class _Weightless(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any) -> Tensor:
        ctx.layer, ctx.shape = layer, x.shape
        return _run(layer, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return input_gradient(ctx.layer, ctx.shape, gradient), None


def _run(layer: Any, x: Tensor) -> Tensor:
    with torch.inference_mode():
        out = type(layer).forward(layer, x.detach())
    return alias(out)


def _norm(layer: Any, x: Tensor) -> Tensor:
    weight = bias = None
    if layer.weight is not None:
        with torch.no_grad(), borrowed(layer, x) as cast:
            weight, bias = (None if part is None else part.clone() for part in cast)
    x = x.clone()  # the host adds ControlNet's residuals to its streams in place
    if isinstance(layer, nn.GroupNorm):
        return F.group_norm(x, layer.num_groups, weight, bias, layer.eps)
    if isinstance(layer, nn.LayerNorm):
        return F.layer_norm(x, layer.normalized_shape, weight, bias, layer.eps)
    return F.rms_norm(x, layer.normalized_shape, weight, layer.eps)


def _refusal(name: str, layer: nn.Module, reason: str) -> BindingError:
    return BindingError(
        f"R-Bind cannot take a gradient through {name} ({type(layer).__qualname__}): {reason}. "
        "Load an fp16, bf16 or fp8 model with the stock loader, and LoRAs with Load LoRA."
    )


class Differentiable:
    """Lends a loaded network a backward pass with respect to its input."""

    def __init__(self, network: nn.Module) -> None:
        self._forwards: list[tuple[nn.Module, Callable[[Tensor], Tensor]]] = []
        self._others: list[nn.Module] = []
        self._checked: set[str] = set()
        for name, module in network.named_modules():
            if isinstance(module, comfy.ops.CastWeightBiasOp):
                self._forwards.append((module, self._forward_for(name, module)))
            elif module._parameters:
                self._others.append(module)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Enter outside inference mode. The network is as it was afterwards."""
        with ExitStack() as stack:
            for layer, forward in self._forwards:
                stack.callback(_put, vars(layer), "forward", _put(vars(layer), "forward", forward))
            for module in self._others:  # the host never streams these
                for key, parameter in module._parameters.items():
                    if parameter is not None:
                        stack.callback(_put, module._parameters, key, parameter)
                        _put(module._parameters, key, alias(parameter))
            yield

    def _forward_for(self, name: str, layer: Any) -> Callable[[Tensor], Tensor]:
        if getattr(layer.forward, "__func__", None) is not type(layer).forward:
            raise _refusal(name, layer, "another node, such as a bypass LoRA, has replaced it")
        if isinstance(layer, (nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)):
            return partial(_norm, layer)
        if isinstance(layer, nn.Conv2d):
            if layer.padding_mode != "zeros" or "_conv_forward" in vars(layer):
                raise _refusal(name, layer, "a tiling node has changed its padding")
        elif not hasattr(layer, "in_features"):
            raise _refusal(name, layer, "this kind of layer is not supported")
        return partial(self._linear, name, layer)

    def _linear(self, name: str, layer: Any, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return _run(layer, x)
        if type(layer) not in _STOCK and name not in self._checked:
            _check_backward(name, layer, x.detach())
            self._checked.add(name)
        return _Weightless.apply(x, layer)


def _check_backward(name: str, layer: Any, x: Tensor) -> None:
    """Refuse a layer that is more than the weight the host hands out: <Jx, g> = <x, J'g>."""
    change = _run(layer, x) - _run(layer, torch.zeros_like(x))
    try:
        back = input_gradient(layer, x.shape, change)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise _refusal(name, layer, "its weight is in a format of its own") from error
    expected, actual = change.float().square().sum(), (x.float() * back.float()).sum()
    if (expected - actual).abs() > 0.02 * expected:
        raise _refusal(name, layer, "its output does not follow from its weight")


def _put(table: dict[str, Any], key: str, value: Any) -> Any:
    """Set an entry, or delete it for None. Returns the value that undoes this."""
    previous = table.get(key)
    if value is None:
        del table[key]
    else:
        table[key] = value
    return previous
