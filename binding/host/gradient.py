"""The cut pass: one conditioning's attention, and a loss's gradient with respect to the latent."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.samplers
import torch
from comfy.cli_args import args as host_arguments
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import BindingError
from .capture import AllRead, Capture, CrossCapture, JointCapture
from .families import Family
from .foreign import OVERRIDE, ChainedAttention, adapted, call_foreign
from .layers import choose_blocks
from .memory import Footprint
from .swap import swapped
from .weights import Differentiable, compute_dtype

# A step cache would answer from an earlier latent, and a compiled model would ignore the hooks.
_LEFT_OUT = ("easycache", "torch.compile")
_FP16_LOSS_SCALE = 1024.0

Cond = dict[str, Any]
Call = dict[str, Any]  # the host's arguments for one model call
Forward = Callable[[Call], Any]
# From attention (B, h, w, T): each image's loss (B,), and its parts (B, n) for the report.
Objective = Callable[[Tensor], tuple[Tensor, Tensor]]


class CutPass:
    """Runs the host's loaded model up to the last layer read, for the length of one run.

    The host prepares each call as it does for sampling (area, mask, hooks, ControlNet).
    Both methods return None outside the cond's time range.
    """

    def __init__(self, patcher: Any, family: Family, layers: str) -> None:
        self._patcher, self._model, self._family = patcher, patcher.model, family
        self.blocks = choose_blocks(self._model.diffusion_model, family, layers)
        self._network = Differentiable(self._model.diffusion_model)
        self._footprint = Footprint(self._model, family, [*self.blocks.values()][-1])
        self._chained: dict[int, tuple[Any, ChainedAttention]] = {}
        self.frugal = False

    def attention(self, cond: Cond, x: Tensor, sigma: Tensor, options: Any) -> Tensor | None:
        """R-Bind's A (B, h, w, T), over the cond's area, with no gradient."""
        found = []

        def read(forward: Forward, call: Call) -> Tensor:
            call = _own(call, slice(None))
            with self._capturing(call) as capture, suppress(AllRead):
                forward(call)
            found.append(self._unpadded(capture, cond))
            return call["input"]

        self._through_host(cond, x, sigma, options, read)
        return found[0] if found else None

    def gradient(
        self, cond: Cond, objective: Objective, x: Tensor, sigma: Tensor, options: Any
    ) -> tuple[Tensor, Tensor] | None:
        """The gradient, shaped as x, and the loss's parts.

        The host gets the gradient in place of a prediction, and puts it where the cond applies.
        """
        parts: list[Tensor] = []

        def differentiate(forward: Forward, call: Call) -> Tensor:
            run = partial(self._differentiate, cond, objective, forward, call)
            gradients, found = zip(*self._within_memory(run, call["input"]), strict=True)
            parts.append(torch.cat(found))
            return torch.cat(gradients)

        gradient = self._through_host(cond, x, sigma, options, differentiate)
        return (gradient, parts[0]) if parts else None

    def _through_host(
        self, cond: Cond, x: Tensor, sigma: Tensor, options: Any, use: Callable[..., Tensor]
    ) -> Tensor:
        options = comfy.model_patcher.create_model_options_clone(options)
        options.pop("multigpu_clones", None)
        for wrappers in options.get("transformer_options", {}).get("wrappers", {}).values():
            for key in _LEFT_OUT:
                wrappers.pop(key, None)
        other = options.get("model_function_wrapper")

        def forward(apply_model: Callable[..., Tensor], call: Call) -> Tensor:
            if other is not None:
                return call_foreign(other, apply_model, call)
            return apply_model(call["input"], call["timestep"], **call["c"])

        options["model_function_wrapper"] = lambda apply, call: use(partial(forward, apply), call)
        return comfy.samplers.calc_cond_batch(self._model, [[cond]], x, sigma, options)[0]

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
            call = _own(call, rows)
            x = call["input"].requires_grad_()
            with (
                self._capturing(call) as capture,
                self._footprint.checkpointed() if self.frugal else nullcontext(),
            ):
                with suppress(AllRead):
                    forward(call)
                attention = self._unpadded(capture, cond)
                if not attention.requires_grad:
                    raise _blocked("the latent does not reach the attention")
                loss, parts = objective(attention)
                (pull,) = torch.autograd.grad(loss.sum(), attention)
                moves = self._backward(attention, pull, x) if pull.any() else torch.zeros_like(x)
                return moves, parts.detach()

    @contextmanager
    def _capturing(self, call: Call) -> Iterator[Capture]:
        c, network = call["c"], self._model.diffusion_model
        capture: Capture = (
            JointCapture(network, self.blocks, call["input"], c)
            if self._family.joint_blocks
            else CrossCapture(self.blocks, c["c_crossattn"].shape[1])
        )
        options, chained = c["transformer_options"], None
        if (other := options.get(OVERRIDE)) is not None:
            chained = self._chained.setdefault(id(other), (other, ChainedAttention(other)))[1]
        add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "semantic_binding", _no_prefetch, options)
        with capture.reading(options, chained):
            yield capture

    def _unpadded(self, capture: Capture, cond: Cond) -> Tensor:
        attention = capture.mean()
        return (
            attention[..., -cond["cross_attn"].shape[1] :] if self._family.pads_left else attention
        )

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


def _own(call: Call, rows: slice) -> Call:
    """A copy of a call, for some images of its batch. The model uses up ControlNet's lists."""
    batch, c = len(call["input"]), dict(call["c"])
    options = adapted(c.pop("transformer_options"))

    def take(x: Tensor) -> Tensor:
        return (x[rows] if x.shape[:1] == (batch,) else x).clone()

    own = tree_map_only(Tensor, take, call | {"c": c})
    own["c"]["transformer_options"] = options
    return own


def _no_prefetch(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """A pass that is left early must not leave the next block's weights pinned."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, dict) and "prefetch_dynamic_vbars" in value:
            value["prefetch_dynamic_vbars"] = False
    return executor(*args, **kwargs)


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


def _blocked(cause: str) -> BindingError:
    return BindingError(
        f"R-Bind cannot take a gradient through this model ({cause}). Remove other nodes' "
        "model patches one at a time, or update ComfyUI."
    )
