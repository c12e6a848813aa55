"""The gradient of a loss on attention, with respect to the latent."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ..attention.kernels import OVERRIDE
from ..attention.reading import Call, Forward, ReadingPass, own_call
from ..attention.seamless import SEAMLESS
from ..models.architecture import compute_dtype
from ..refusal import NoGradient, is_out_of_memory
from ..swap import swapped
from ..types import Cond, Options
from .backend import differentiable_backend, everywhere
from .footprint import Footprint
from .foreign import ChainedAttention, adapted, call_foreign
from .frugal import checkpointed
from .fused import unfused
from .weights import Differentiable

_FP16_LOSS_SCALE = 1024.0
_TOO_LARGE = (
    "there is too little memory for its gradient",
    "Make the picture smaller, or start ComfyUI with --reserve-vram 2.",
)

# From attention (B, h, w, T): each image's loss (B,), and its parts (B, n) for the report.
Objective = Callable[[Tensor], tuple[Tensor, Tensor]]


class GradientPass:
    """A reading pass with a backward, for the length of one run."""

    def __init__(self, reading: ReadingPass) -> None:
        self._reading, self._patcher, self._model = reading, reading.patcher, reading.patcher.model
        self._chained: dict[int, ChainedAttention] = {}
        self._footprints: dict[object, Footprint] = {}
        self._backend = differentiable_backend()
        self.frugal = False

    @cached_property
    def _network(self) -> Differentiable:
        """With the models that patches bring, whose weights the host streams as well."""
        more = [
            *self._patcher.model_patches_models(),
            *self._patcher.get_nested_additional_models(),
        ]
        return Differentiable([self._model.diffusion_model, *(patcher.model for patcher in more)])

    def gradient(
        self, cond: Cond, objective: Objective, x: Tensor, sigma: Tensor, options: Options
    ) -> tuple[Tensor, Tensor] | None:
        """The gradient, shaped as x, and the loss's parts. None outside the cond's time range.

        Raises NoGradient where none can be had.
        """
        parts: list[Tensor] = []
        if (footprint := self._footprints.get(cond["uuid"])) is None:
            footprint = self._footprints[cond["uuid"]] = Footprint(self._reading, cond)

        def differentiate(forward: Forward, call: Call) -> Tensor:
            def run(rows: slice) -> tuple[Tensor, Tensor]:
                small = forward._replace(run=partial(checkpointed, footprint.modules, forward))
                return self._differentiate(
                    cond, objective, small if self.frugal else forward, call, rows
                )

            gradients, found = zip(*self._within_memory(run, footprint, call["input"]), strict=True)
            parts.append(torch.cat(found))
            return torch.cat(gradients)

        if (other := options.get("model_function_wrapper")) is not None:
            options = options | {"model_function_wrapper": partial(call_foreign, other)}
        try:
            gradient = self._reading.through_host(cond, x, sigma, options, differentiate)
        except (RuntimeError, AttributeError, TypeError) as error:
            # If sampling itself has this fault, its own call will raise it.
            if is_out_of_memory(error):
                raise NoGradient(*_TOO_LARGE) from error
            logging.warning("Semantic Binding's gradient pass failed.", exc_info=True)
            raise _blocked(str(error).split(". ")[0][:200]) from error
        return (gradient, parts[0]) if parts else None

    def _within_memory(
        self, run: Callable[[slice], Any], footprint: Footprint, x: Tensor
    ) -> list[Any]:
        if not self.frugal:
            owner = (
                self._patcher
                if hasattr(self._patcher, "get_free_memory")
                else comfy.model_management
            )
            if footprint.needed(x.shape, frugal=False) <= owner.get_free_memory(x.device):
                try:
                    return [run(slice(None))]
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                comfy.model_management.soft_empty_cache()
            self.frugal = True
        return [run(slice(row, row + 1)) for row in range(len(x))]

    def _differentiate(
        self, cond: Cond, objective: Objective, forward: Forward, call: Call, rows: slice
    ) -> tuple[Tensor, Tensor]:
        with _autograd(), self._network.lent(), everywhere(self._backend):
            call = own_call(call, rows)
            x, c = call["input"].requires_grad_(), call["c"]
            options = c["transformer_options"] = adapted(c["transformer_options"])
            options.pop(SEAMLESS, None)  # its attention has no backward
            if (other := options.get(OVERRIDE)) is not None:
                chained = ChainedAttention(other, self._backend)
                options[OVERRIDE] = self._chained.setdefault(id(other), chained)
            with self._reading.reading(cond, forward, call, self._backend) as attention:
                if not attention.requires_grad:
                    raise _blocked("the latent does not reach the attention")
                loss, parts = objective(attention)
                (pull,) = torch.autograd.grad(loss.sum(), attention)
                moves = self._backward(attention, pull, x) if pull.any() else torch.zeros_like(x)
                return moves, parts.detach()

    def _backward(self, attention: Tensor, pull: Tensor, x: Tensor) -> Tensor:
        if compute_dtype(self._model) != torch.float16:
            return torch.autograd.grad(attention, x, pull)[0]
        # Scaled, so that small gradients do not underflow; unscaled for an image that overflows.
        (scaled,) = torch.autograd.grad(attention, x, pull * _FP16_LOSS_SCALE, retain_graph=True)
        gradient = scaled / _FP16_LOSS_SCALE
        overflowed = ~gradient.flatten(1).isfinite().all(1)
        if overflowed.any():
            (plain,) = torch.autograd.grad(attention, x, pull)
            return plain.where(overflowed.view(-1, *[1] * (x.ndim - 1)), gradient)
        return gradient


@contextmanager
def _autograd() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # the host casts here
        # PyTorch code in place of fused kernels.
        stack.enter_context(swapped(vars(comfy.model_management), "in_training", True))
        stack.enter_context(unfused())
        # A ControlNet patch that meets a new size runs its VAE, and then loads the model again.
        load = torch.inference_mode()(comfy.model_management.load_models_gpu)
        stack.enter_context(swapped(vars(comfy.model_management), "load_models_gpu", load))
        yield


def _blocked(cause: str) -> NoGradient:
    return NoGradient(
        f"no gradient passes through it ({cause})",
        "Remove other nodes' model patches one at a time, or update ComfyUI.",
    )
