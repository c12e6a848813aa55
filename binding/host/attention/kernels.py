"""Computing an attention with the host's back end, or with one that takes what it does not."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.ldm.modules.attention as host
import comfy.model_management
import comfy.ops
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

OVERRIDE = "optimized_attention_override"
# Besides PyTorch's, these take any mask and any head width. Sage, Flash and int8 kernels do not.
_GENERAL = ("attention_basic", "attention_sub_quad", "attention_split", "attention_xformers")
_PASSED_ON = ("attn_precision", "transformer_options")
_FUSED = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)

Backend = Callable[..., Tensor]


@dataclass(frozen=True)
class Kernels:
    """For one attention."""

    backend: Backend | None  # None where the host has not named one
    other: Callable[..., Tensor] | None  # another pack's override or replacement
    arguments: dict[str, Any]  # the host's keyword arguments

    @property
    def has_other(self) -> bool:
        return self.other is not None

    def stock(self, *args: Any, **kwargs: Any) -> Tensor:
        """What would have run without a tap."""
        assert self.backend is not None
        attend = self.backend if self.other is None else partial(self.other, self.backend)
        return attend(*args, **kwargs)

    def general(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, width: int | None = None
    ) -> Tensor:
        """Attention (B, H, N, D) whose logits are scaled as for heads of `width`."""
        if (backend := self._general()) is not host.attention_pytorch:
            return self._call(backend, q, k, v, mask, width)
        scale, mask = (width or q.shape[-1]) ** -0.5, None if mask is None else mask.to(q.dtype)
        return comfy.ops.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)

    def chained(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, width: int) -> Tensor:
        """As `general`, through another pack's override unless that refuses so wide a head."""
        if self.other is not None:
            with suppress(AssertionError, RuntimeError, ValueError):
                return self._call(partial(self.other, self._general()), q, k, v, mask, width)
        return self.general(q, k, v, mask, width)

    def has_totals(self, q: Tensor) -> bool:
        """Whether `with_totals` can stand in. It has no backward, and AMD's totals differ."""
        is_known = q.is_cpu or (q.is_cuda and not torch.version.hip)
        is_plain = not self.has_other and self._general() is host.attention_pytorch
        is_known &= q.shape[-1] % 8 == 0  # the kernels themselves pad nothing
        return is_known and is_plain and not torch.is_grad_enabled() and _choice(q, q, q) in _FUSED

    @staticmethod
    def with_totals(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """PyTorch's fused attention, and the log of the softmax's denominators (B, H, N).

        Only the kernels themselves give those, so the one that the host would get is called.
        """
        aten = torch.ops.aten
        if not q.is_cuda:
            return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)
        choice = _choice(q, k, v, mask)
        if choice == SDPBackend.FLASH_ATTENTION:
            out, totals, *_ = aten._scaled_dot_product_flash_attention(q, k, v)
        elif choice == SDPBackend.CUDNN_ATTENTION:
            out, totals, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, mask, True)
        else:
            mask = None if mask is None else mask.expand(-1, q.shape[1], -1, -1)
            out, totals, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, mask, True)
        return out, totals.flatten(2)[..., : q.shape[2]]

    def _general(self) -> Backend:
        backend = self.backend or host.optimized_attention
        name = getattr(backend, "__name__", "")  # an override is given it without its wrapper
        if name in (*_GENERAL, "attention_pytorch"):
            return getattr(host, name)
        is_fused = comfy.model_management.pytorch_attention_enabled()  # not on older Radeons
        return host.attention_pytorch if is_fused else host.attention_sub_quad

    def _call(
        self, attend: Backend, q: Tensor, k: Tensor, v: Tensor, mask: Any, width: int | None
    ) -> Tensor:
        if width:  # older hosts take no scale
            q = q * (q.shape[-1] / width) ** 0.5
        more = {key: self.arguments[key] for key in _PASSED_ON if key in self.arguments}
        more |= {"skip_reshape": True, "skip_output_reshape": True, "_inside_attn_wrapper": True}
        return attend(q, k, v, q.shape[1], mask=None if mask is None else mask.to(q.dtype), **more)


def _choice(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> SDPBackend:
    order = getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", None)
    with sdpa_kernel(order, set_priority=True) if order else nullcontext():
        return SDPBackend(torch._fused_sdp_choice(q, k, v, mask))
