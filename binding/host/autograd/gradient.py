"""The gradient of a loss on attention, with respect to the latent."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import comfy.model_management
import torch
from comfy.cli_args import args as host_arguments
from comfy.ldm.modules.attention import attention_pytorch
from torch import Tensor

from ..attention.kernels import OVERRIDE
from ..attention.reading import Call, Forward, ReadingPass, own_call
from ..refusal import NoGradient
from ..swap import swapped
from ..types import Cond, Options
from .foreign import ChainedAttention, adapted, call_foreign
from .memory import Footprint
from .weights import Differentiable, compute_dtype

_FP16_LOSS_SCALE = 1024.0

# From attention (B, h, w, T): each image's loss (B,), and its parts (B, n) for the report.
Objective = Callable[[Tensor], tuple[Tensor, Tensor]]


class GradientPass:
    """A reading pass with a backward, for the length of one run."""

    def __init__(self, reading: ReadingPass) -> None:
        self._reading, self._patcher, self._model = reading, reading.patcher, reading.patcher.model
        self._footprint = Footprint(self._model, reading.architecture, reading.sites[-1])
        self._chained: dict[int, ChainedAttention] = {}
        self.frugal = False

    @cached_property
    def _network(self) -> Differentiable:
        return Differentiable(self._model.diffusion_model)

    def gradient(
        self, cond: Cond, objective: Objective, x: Tensor, sigma: Tensor, options: Options
    ) -> tuple[Tensor, Tensor] | None:
        """The gradient, shaped as x, and the loss's parts. None outside the cond's time range.

        Raises NoGradient where none can be had.
        """
        parts: list[Tensor] = []

        def differentiate(forward: Forward, call: Call) -> Tensor:
            run = partial(self._differentiate, cond, objective, forward, call)
            gradients, found = zip(*self._within_memory(run, call["input"]), strict=True)
            parts.append(torch.cat(found))
            return torch.cat(gradients)

        if (other := options.get("model_function_wrapper")) is not None:
            options = options | {"model_function_wrapper": partial(call_foreign, other)}
        gradient = self._reading.through_host(cond, x, sigma, options, differentiate)
        return (gradient, parts[0]) if parts else None

    def _within_memory(self, run: Callable[[slice], Any], x: Tensor) -> list[Any]:
        if not self.frugal:
            owner = (
                self._patcher
                if hasattr(self._patcher, "get_free_memory")
                else comfy.model_management
            )
            if self._footprint.needed(x.shape, frugal=False) <= owner.get_free_memory(x.device):
                with suppress(torch.cuda.OutOfMemoryError):
                    return [run(slice(None))]
                comfy.model_management.soft_empty_cache()
            self.frugal = True
        return [run(slice(row, row + 1)) for row in range(len(x))]

    def _differentiate(
        self, cond: Cond, objective: Objective, forward: Forward, call: Call, rows: slice
    ) -> tuple[Tensor, Tensor]:
        with _autograd(), self._network.lent():
            call = own_call(call, rows)
            x, c = call["input"].requires_grad_(), call["c"]
            options = c["transformer_options"] = adapted(c["transformer_options"])
            if (other := options.get(OVERRIDE)) is not None:
                options[OVERRIDE] = self._chained.setdefault(id(other), ChainedAttention(other))
            if self.frugal:
                forward = partial(self._footprint.checkpointed, forward)
            with self._reading.reading(cond, forward, call, attention_pytorch) as attention:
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
            gradient[overflowed] = torch.autograd.grad(attention, x, pull)[0][overflowed]
        return gradient


@contextmanager
def _autograd() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # the host casts here
        # PyTorch code in place of fused kernels, and no replay of recorded allocations.
        stack.enter_context(swapped(vars(comfy.model_management), "in_training", True))
        stack.enter_context(swapped(vars(host_arguments), "disable_comfy_compiler", True))
        try:
            yield
        except RuntimeError as error:
            causes = ("Inference tensors cannot", "no autograd formula", "by an inplace operation")
            if any(cause in str(error) for cause in causes):
                raise _blocked(str(error).split(". ")[0]) from error
            raise


def _blocked(cause: str) -> NoGradient:
    return NoGradient(
        f"no gradient passes through it ({cause})",
        "Remove other nodes' model patches one at a time, or update ComfyUI.",
    )
