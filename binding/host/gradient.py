"""The gradient pass: the loss's gradient with respect to the latent, for one conditioning."""

from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.model_patcher
import comfy.samplers
import torch
from torch import Tensor

from ..errors import BindingError
from ..guidance.losses import Losses
from ..guidance.targets import Targets
from .capture import Capture
from .layers import Attention, choose_blocks
from .weights import Differentiable

# A step cache would answer from an earlier latent, and a compiled model would ignore the hooks.
_LEFT_OUT = ("easycache", "torch.compile")
_FP16_LOSS_SCALE = 1024.0


class GradientPass:
    """Differentiates R-Bind's loss on the host's loaded model, for the length of one run."""

    def __init__(
        self, model: Any, attention: Attention, layers: str, weights: tuple[float, ...]
    ) -> None:
        self._model = model
        self._attention = attention
        self._weights = weights
        self._network = Differentiable(model.diffusion_model)
        self._losses: dict[tuple[Targets, int], Losses] = {}
        self.blocks = choose_blocks(model.diffusion_model, attention, layers)

    def __call__(
        self, cond: dict[str, Any], targets: Targets, x: Tensor, sigma: Tensor, model_options: Any
    ) -> tuple[Tensor, Tensor] | None:
        """The gradient, shaped as x, and the losses (B, 3). None outside the cond's time range.

        The host prepares the call as it does for sampling (area, mask, hooks, ControlNet). It is
        handed the gradient in place of a prediction, and puts that where the cond applies.
        """
        options = comfy.model_patcher.create_model_options_clone(model_options)
        options.pop("multigpu_clones", None)
        for wrappers in options.get("transformer_options", {}).get("wrappers", {}).values():
            for key in _LEFT_OUT:
                wrappers.pop(key, None)
        other = options.get("model_function_wrapper", _call_model)
        losses: list[Tensor] = []
        options["model_function_wrapper"] = partial(self._differentiate, other, targets, losses)
        (gradient,) = comfy.samplers.calc_cond_batch(self._model, [[cond]], x, sigma, options)
        return (gradient, losses[0]) if losses else None

    def _differentiate(
        self,
        wrapper: Callable[..., Tensor],
        targets: Targets,
        record: list[Tensor],
        apply_model: Callable[..., Tensor],
        call: dict[str, Any],
    ) -> Tensor:
        tokens = call["c"]["c_crossattn"].shape[1]
        capture = Capture(self._model.diffusion_model, self._attention, self.blocks, tokens)
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),  # the host casts on this thread
            self._network.lent(),
        ):
            x = call["input"].clone().requires_grad_()
            try:
                with capture.reading(call["c"]["transformer_options"]):
                    wrapper(apply_model, {**call, "input": x, "timestep": call["timestep"].clone()})
            except RuntimeError as error:
                if "Inference tensors cannot be saved" not in str(error):
                    raise
                raise _blocked() from error
            if (targets, tokens) not in self._losses:
                self._losses[targets, tokens] = Losses(targets, tokens, x.device)
            losses = self._losses[targets, tokens](capture.mean())
            if not losses.requires_grad:
                raise _blocked()
            record.append(losses.detach())
            total = sum(w * loss for w, loss in zip(self._weights, losses.sum(0), strict=True))
            return self._backward(torch.as_tensor(total), x)

    def _backward(self, loss: Tensor, x: Tensor) -> Tensor:
        if (self._model.manual_cast_dtype or self._model.get_dtype()) != torch.float16:
            return torch.autograd.grad(loss, x)[0]
        # Scaled, so that small gradients do not underflow; unscaled for an image that overflows.
        (scaled,) = torch.autograd.grad(loss * _FP16_LOSS_SCALE, x, retain_graph=True)
        gradient = scaled / _FP16_LOSS_SCALE
        overflowed = ~gradient.flatten(1).isfinite().all(1)
        if overflowed.any():
            gradient[overflowed] = torch.autograd.grad(loss, x)[0][overflowed]
        return gradient


def _call_model(apply_model: Callable[..., Tensor], call: dict[str, Any]) -> Tensor:
    return apply_model(call["input"], call["timestep"], **call["c"])


def _blocked() -> BindingError:
    return BindingError(
        "R-Bind cannot take a gradient through another node's model patch, such as IPAdapter or "
        "GLIGEN. Remove that patch from the model that R-Bind samples with."
    )
