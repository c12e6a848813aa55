"""Gradients through the host's layers, keeping none of their weights.

The host may evict a weight, or reuse its buffer, as soon as a layer has run. A backward pass
that kept it would be wrong with no error. So a linear or convolution layer runs as it does
when sampling, and its backward asks the host for the weight again. A norm keeps a copy.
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

from ..refusal import NoGradient
from ..swap import swapped
from .foreign import call_foreign

_STOCK = {
    getattr(operations, name)
    for operations in (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
    for name in ("Linear", "Conv2d")
}
# Factors on a linear layer's input that are not in the weight that the host hands out.
_SCALES = ("scale_weight", "pre_quant_scale")
_PROBED_ROWS = 64
_FEW_POSITIONS = 128  # up to here, a convolution kernel mostly spends its time repacking the weight


def compute_dtype(model: Any) -> torch.dtype:
    """What a host model calculates in, however its weights are stored."""
    return model.manual_cast_dtype or model.get_dtype()


def alias(x: Tensor) -> Tensor:
    """An ordinary tensor on the memory of an inference tensor, which autograd would refuse."""
    empty = torch.empty(0, dtype=x.dtype, device=x.device)
    return empty.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


@contextmanager
def borrowed(layer: Any, like: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
    """A layer's dense weight and bias, LoRA included. They are valid only inside the block."""
    if hasattr(layer, "is_ggml_quantized") and layer.is_ggml_quantized():
        with torch.inference_mode():
            own = layer.cast_bias_weight(like)
        yield own
        return
    with torch.inference_mode():  # the host writes into its own inference buffers
        weight, bias, token = comfy.ops.cast_bias_weight(layer, like, offloadable=True)
    try:
        with torch.inference_mode():
            dense = _dense(weight), None if bias is None else _dense(bias)
        yield dense
    finally:
        with torch.inference_mode():
            comfy.ops.uncast_bias_weight(layer, weight, bias, token)


def _dense(x: Tensor) -> Tensor:
    if isinstance(x, QuantizedTensor):
        return x.dequantize()
    return x if type(x) in (Tensor, nn.Parameter) else x.as_subclass(Tensor)


def _scaled(layer: Any, weight: Tensor) -> Tensor:
    for name in _SCALES:
        if (scale := layer._parameters.get(name)) is not None:
            weight = weight * scale.to(weight)
    return weight


def input_gradient(layer: Any, shape: torch.Size, gradient: Tensor) -> Tensor:
    """A linear or convolution layer's backward."""
    with torch.no_grad(), borrowed(layer, gradient) as (weight, _):
        if isinstance(layer, nn.Conv2d):
            if layer.groups == 1 and gradient[:, 0].numel() <= _FEW_POSITIONS:
                columns = weight.flatten(1).T @ gradient.flatten(2)
                spacing: Any = (layer.dilation, layer.padding, layer.stride)
                return F.fold(columns, shape[2:], layer.kernel_size, *spacing)
            geometry: Any = (layer.stride, layer.padding, layer.dilation, layer.groups)
            return conv2d_input(shape, weight, gradient, *geometry)
        return gradient @ _scaled(layer, weight)


class _Weightless(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any) -> Tensor:
        ctx.layer, ctx.shape = layer, x.shape
        return _run_smooth(layer, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return input_gradient(ctx.layer, ctx.shape, gradient), None


def _run(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    with torch.inference_mode():
        out = type(layer).forward(layer, x.detach(), *args, **kwargs)
    return alias(out)


def _run_smooth(layer: Any, x: Tensor) -> Tensor:
    """A quantized layer may round its input too, and rounding has no gradient."""
    if not isinstance(layer.weight, QuantizedTensor):
        return _run(layer, x)
    with torch.no_grad(), borrowed(layer, x) as (weight, bias):
        return F.linear(x, _scaled(layer, weight), bias)


def _norm(layer: Any, x: Tensor) -> Tensor:
    weight = bias = None
    if layer.weight is not None:
        with torch.no_grad(), borrowed(layer, x) as cast:
            weight, bias = (None if part is None else part.clone() for part in cast)
    x = x.clone()  # the host adds residuals to its streams in place
    if isinstance(layer, nn.GroupNorm):
        return F.group_norm(x, layer.num_groups, weight, bias, layer.eps)
    if isinstance(layer, nn.LayerNorm):
        return F.layer_norm(x, layer.normalized_shape, weight, bias, layer.eps)
    return F.rms_norm(x, layer.normalized_shape, weight, layer.eps)


def _other(name: str, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if x.requires_grad:
        raise _refusal(name, layer, "this kind of layer is not supported")
    return _run(layer, x, *args, **kwargs)


def _refusal(name: str, layer: nn.Module, reason: str) -> NoGradient:
    return NoGradient(
        f"its layer {name} ({type(layer).__qualname__}) has no gradient, as {reason}",
        "Load the model with a stock or GGUF loader, and leave out the node that changes it.",
    )


class Differentiable:
    """Lends a loaded network a backward pass with respect to its input."""

    def __init__(self, network: nn.Module) -> None:
        self._forwards: list[tuple[dict[str, Any], str, Callable[..., Tensor]]] = []
        self._others: list[nn.Module] = []
        self._checked: set[str] = set()
        for name, module in network.named_modules():
            if isinstance(module, comfy.ops.CastWeightBiasOp):
                self._add_layer(name, module)
            elif module._parameters:
                self._others.append(module)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Enter outside inference mode. The network is as it was afterwards."""
        with ExitStack() as stack:
            for table, key, forward in self._forwards:
                stack.enter_context(swapped(table, key, forward))
            for module in self._others:  # the host never streams these
                for key, parameter in module._parameters.items():
                    if parameter is not None:
                        stack.enter_context(swapped(module._parameters, key, alias(parameter)))
            yield

    def _add_layer(self, name: str, layer: Any) -> None:
        # Each bypass LoRA has taken the layer's forward, and calls the one that it found there.
        owner, key = layer, "forward"
        while hasattr(bypass := getattr(getattr(owner, key), "__self__", None), "original_forward"):
            owner, key = bypass, "original_forward"
        if getattr(getattr(owner, key), "__func__", None) is not type(layer).forward:
            raise _refusal(name, layer, "another node has replaced it")
        if owner is not layer:
            self._forwards.append((vars(layer), "forward", partial(call_foreign, layer.forward)))
        self._forwards.append((vars(owner), key, self._forward_for(name, layer)))

    def _forward_for(self, name: str, layer: Any) -> Callable[..., Tensor]:
        if isinstance(layer, (nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)):
            return partial(_norm, layer)
        if isinstance(layer, nn.Conv2d):
            if layer.padding_mode != "zeros" or "_conv_forward" in vars(layer):
                raise _refusal(name, layer, "a tiling node has changed its padding")
        elif not hasattr(layer, "in_features"):
            return partial(_other, name, layer)
        return partial(self._linear, name, layer)

    def _linear(self, name: str, layer: Any, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return _run_smooth(layer, x)
        if type(layer) not in _STOCK and name not in self._checked:
            _check_backward(name, layer, x.detach())
            self._checked.add(name)
        return _Weightless.apply(x, layer)


def _check_backward(name: str, layer: Any, x: Tensor) -> None:
    """Refuse a layer that is more than the weight the host hands out: <Jx, g> = <x, J'g>."""
    x = x[:1] if isinstance(layer, nn.Conv2d) else x.reshape(-1, x.shape[-1])[-_PROBED_ROWS:]
    change = _run(layer, x) - _run(layer, torch.zeros_like(x))
    try:
        back = input_gradient(layer, x.shape, change)
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise _refusal(name, layer, "its weight is in a format of its own") from error
    expected, actual = change.float().square().sum(), (x.float() * back.float()).sum()
    tolerance = 0.2 if isinstance(layer.weight, QuantizedTensor) else 0.02  # 4-bit inputs
    if (expected - actual).abs() > tolerance * expected:
        raise _refusal(name, layer, "its output does not follow from its weight")
