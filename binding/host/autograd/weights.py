"""Gradients through the host's layers, keeping none of their weights.

The host may evict a weight, or reuse its buffer, as soon as a layer has run. A backward pass
that kept it would be wrong with no error. So a linear or convolution layer runs as it does
when sampling, and its backward asks the host for the weight again. A norm keeps a copy.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.ops
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input, conv3d_input
from torch.utils.checkpoint import checkpoint

from ..attention.reaching import replaced_methods
from ..refusal import NoGradient, is_out_of_memory
from ..swap import swapped
from .foreign import call_foreign

_Conv = nn.Conv2d | nn.Conv3d
_STOCK = {
    getattr(operations, name)
    for operations in (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
    for name in ("Linear", "Conv2d", "Conv3d", "GroupNorm", "LayerNorm", "RMSNorm")
}
# Factors on a linear layer's input that are not in the weight that the host hands out.
_SCALES = ("scale_weight", "pre_quant_scale")
_PROBED = 32  # rows, or a convolution's height and width
_OWN_FORMAT = "its weight is in a format of its own"
_NOT_ITS_WEIGHT = "its output does not follow from its weight"
_FEW_POSITIONS = 256  # up to here, a CPU's convolution mostly spends its time repacking the weight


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


def _is_better_as_product(layer: Any, x: Tensor) -> bool:
    is_plain = isinstance(layer, nn.Conv2d) and type(layer) in _STOCK and layer.groups == 1
    return is_plain and x.is_cpu and x[:, 0].numel() <= _FEW_POSITIONS


def _window(layer: Any) -> Any:
    return layer.kernel_size, layer.dilation, layer.padding, layer.stride


def _convolved(layer: Any, x: Tensor) -> Tensor:
    sides = zip(x.shape[2:], *_window(layer), strict=True)
    size = [(n + 2 * pad - gap * (k - 1) - 1) // stride + 1 for n, k, gap, pad, stride in sides]
    with torch.no_grad(), borrowed(layer, x) as (weight, bias):
        out = (weight.flatten(1) @ F.unfold(x, *_window(layer))).unflatten(2, size)
        return alias(out if bias is None else out + bias[:, None, None])


def input_gradient(layer: Any, shape: torch.Size, gradient: Tensor) -> Tensor:
    """A linear or convolution layer's backward."""
    with torch.no_grad(), borrowed(layer, gradient) as (weight, _):
        if _is_better_as_product(layer, gradient):
            return F.fold(weight.flatten(1).T @ gradient.flatten(2), shape[2:], *_window(layer))
        if isinstance(layer, _Conv):
            is_flat = isinstance(layer, nn.Conv2d)
            geometry: Any = (layer.stride, layer.padding, layer.dilation, layer.groups)
            return (conv2d_input if is_flat else conv3d_input)(shape, weight, gradient, *geometry)
        return gradient @ _scaled(layer, weight)


class _Weightless(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any) -> Tensor:
        ctx.layer, ctx.shape = layer, x.shape
        return (_convolved if _is_better_as_product(layer, x) else _run_smooth)(layer, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return input_gradient(ctx.layer, ctx.shape, gradient), None


def _run(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    with torch.inference_mode():
        x = x.detach() if type(layer) in _STOCK else x.clone()  # fp8 layers clamp it in place
        out = type(layer).forward(layer, x, *args, **kwargs)
    return alias(out)


def _is_quantized(layer: Any) -> bool:
    weight = layer.weight
    is_fp8 = weight.is_floating_point() and weight.dtype.itemsize == 1
    return isinstance(weight, QuantizedTensor) or (is_fp8 and not isinstance(layer, _Conv))


def _run_smooth(layer: Any, x: Tensor) -> Tensor:
    """A quantized layer may round its input too, and rounding has no gradient."""
    if not _is_quantized(layer):
        return _run(layer, x)
    with torch.no_grad(), borrowed(layer, x) as (weight, bias):
        return alias(F.linear(x, _scaled(layer, weight), bias))  # no view: the host adds to it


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
    return recomputed(F.rms_norm, x, layer.normalized_shape, weight, layer.eps)


def recomputed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Keeps only the inputs. An RMS norm that is not fused would keep two copies in fp32."""
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def _own_norm(forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return recomputed(forward, x.clone(), *args, **kwargs)


def _other(name: str, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if x.requires_grad:
        raise _refusal(name, layer, "this kind of layer is not supported")
    return _run(layer, x, *args, **kwargs)


def _unbroken(
    name: str, layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A raw kernel's output has no gradient. The residual stream around it would hide that."""
    out = forward(*args, **kwargs)
    is_needed = any(isinstance(x, Tensor) and x.requires_grad for x in args)
    if is_needed and isinstance(out, Tensor) and not out.requires_grad:
        raise _refusal(name, layer, _OWN_FORMAT)
    return out


def _refusal(name: str, layer: nn.Module, reason: str) -> NoGradient:
    return NoGradient(
        f"its layer {name} ({type(layer).__qualname__}) has no gradient, as {reason}",
        "Load the model with a stock or GGUF loader, and leave out the node that changes it.",
    )


class Differentiable:
    """Lends loaded networks a backward pass with respect to their input."""

    def __init__(self, networks: Iterable[nn.Module]) -> None:
        self._forwards: list[tuple[dict[str, Any], str, Callable[..., Tensor]]] = []
        self._others: list[nn.Module] = []
        self._checked: set[nn.Module] = set()
        named = {module: name for network in networks for name, module in network.named_modules()}
        for module, name in named.items():
            is_leaf = not module._modules
            if is_leaf and hasattr(module, "in_features") and not hasattr(module, "weight"):
                raise _refusal(name, module, _OWN_FORMAT)  # as nunchaku's
            if isinstance(module, comfy.ops.CastWeightBiasOp):
                self._add_layer(name, module)
                continue
            for key in replaced_methods(module):
                self._forwards.append((vars(module), key, partial(call_foreign, vars(module)[key])))
            if module._parameters:
                self._others.append(module)
            if module._parameters and is_leaf:
                forward = partial(_unbroken, name, module, module.forward)
                if "RMSNorm" in type(module).__name__:
                    forward = partial(_own_norm, forward)
                self._forwards.append((vars(module), "forward", forward))

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Enter outside inference mode. The networks are as they were afterwards."""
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
            return partial(self._norm, name, layer)
        if isinstance(layer, _Conv):
            if layer.padding_mode != "zeros" or "_conv_forward" in vars(layer):
                raise _refusal(name, layer, "a tiling node has changed its padding")
        elif not hasattr(layer, "in_features"):
            return partial(_other, name, layer)
        return partial(self._linear, name, layer)

    def _norm(self, name: str, layer: Any, x: Tensor) -> Tensor:
        if type(layer) not in _STOCK:  # such as one that adds 1 to its weight
            if not x.requires_grad:
                return _run(layer, x)
            if layer not in self._checked:
                _check_norm(name, layer, x.detach())
                self._checked.add(layer)
        return _norm(layer, x)

    def _linear(self, name: str, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:  # as a VAE's causal convolution takes
            return _other(name, layer, x, *args, **kwargs)
        if not x.requires_grad:
            return _run_smooth(layer, x)
        if type(layer) not in _STOCK and layer not in self._checked:
            _check_backward(name, layer, x.detach())
            self._checked.add(layer)
        return _Weightless.apply(x, layer)


@torch.no_grad()
def _check_norm(name: str, layer: Any, x: Tensor) -> None:
    expected, actual = _run(layer, x).float(), _norm(layer, x).float()
    if (actual - expected).norm() > 0.02 * expected.norm():
        raise _refusal(name, layer, _NOT_ITS_WEIGHT)


def _check_backward(name: str, layer: Any, x: Tensor) -> None:
    """Refuse a layer that is more than the weight the host hands out: <Jx, g> = <x, J'g>."""
    # With x and g near 1. A real input may hold values that overflow fp16, or that fp8 clamps.
    shape = (
        x[:1, ..., :_PROBED, :_PROBED].shape if isinstance(layer, _Conv) else (_PROBED, x.shape[-1])
    )
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(x)
    bias = _run(layer, torch.zeros_like(x)).float()
    change = _run(layer, x).float() - bias
    pull = F.normalize(change.flatten(), dim=0).view_as(change) * _PROBED
    try:
        back = input_gradient(layer, x.shape, pull.to(x))
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise _refusal(name, layer, _OWN_FORMAT) from error
    expected, actual = (change * pull).sum(), (x.float() * back.float()).sum()
    tolerance = 0.2 if _is_quantized(layer) else 0.02  # 4-bit inputs
    rounding = torch.finfo(x.dtype).eps * (bias * pull).abs().sum()
    if not (expected - actual).abs() <= tolerance * expected + rounding:
        raise _refusal(name, layer, _NOT_ITS_WEIGHT)
