"""One sampling call, and the methods that have joined it."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any
from uuid import uuid4

import torch
from comfy.hooks import HookGroup
from comfy.patcher_extension import (
    WrapperExecutor,
    WrappersMP,
    add_wrapper_with_key,
    copy_nested_dicts,
)
from comfy.samplers import Sampler
from torch import Tensor

from ..attention.calls import ModelCall
from ..attention.reaching import reachable
from ..attention.reading import KEY, ReadingPass
from ..attention.taps import Tap, tapped
from ..autograd.footprint import Footprint
from ..models import architecture_of
from ..models.architecture import Architecture
from ..models.families import family_of
from ..swap import swapped
from ..types import Cond, Executor, Guider, Options, Patcher
from .method import Fact, Method, Report, Request
from .samplers import Steps


class Run:
    # These are known once the model is loaded, when the requests start.
    sigmas: Tensor
    noise: Tensor
    latent: Tensor  # what the run starts from; zeros for an empty latent
    mask: Tensor | None  # of inpainting
    options: Options
    is_full: bool  # it starts at the model's highest noise level
    unmovable: str | None  # the sampler's name, if no method's `move` will be called

    def __init__(self, guider: Guider, requests: Iterable[Request]) -> None:
        self.guider, self.patcher = guider, guider.model_patcher
        self.family = family_of(self.patcher)
        self.report = Report({r: [] for r in sorted(requests, key=lambda r: r.order)})
        self._methods: list[Method] = []
        self._preparing = ExitStack()  # for the time in which the host prepares the conds
        # The guider has its own copy of the options for this call.
        guider.model_options[KEY] = self
        for kind, wrapper in (
            (WrappersMP.PREPARE_SAMPLING, self._reserve),
            (WrappersMP.SAMPLER_SAMPLE, self._sample),
            (WrappersMP.APPLY_MODEL, self._apply_model),
        ):
            add_wrapper_with_key(kind, KEY, wrapper, guider.model_options, is_model_options=True)

    def __deepcopy__(self, _: object) -> "Run":
        """Some packs copy the options that hold the run. They must not get a second model."""
        return self

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of(self.patcher)

    @property
    def sampling(self) -> Any:
        """The model's noise schedule."""
        return self.guider.inner_model.model_sampling

    @property
    def device(self) -> torch.device:
        return self.noise.device

    @property
    def cfg(self) -> float:
        return float(getattr(self.guider, "cfg1", self.guider.cfg))  # DualCFGGuider has two

    def noise_level(self, call: ModelCall) -> float:
        """A call's sigma. Under the usual samplers, this does not wait for the device."""
        return self._steps.level(call.sigma)

    def conds(self, *names: str) -> list[Cond]:
        """Those of some of the guider's lists, or of all."""
        return [
            cond for name in names or self.guider.conds for cond in own_conds(self.guider, name)
        ]

    def record(self, request: Request, *facts: Fact) -> None:
        self.report.facts[request] += facts

    def taps(self, call: ModelCall) -> list[Tap]:
        return [tap for method in self._methods for tap in method.taps(call)]

    def reading_pass(self, layers: str) -> ReadingPass:
        sites = self.architecture.choose(layers)
        return ReadingPass(self.patcher, self.architecture, sites, self.taps)

    def gradient_memory(self, layers: str, shape: torch.Size) -> int:
        """The least bytes in which a gradient pass on the positive can run."""
        footprints = [Footprint(self.reading_pass(layers), c) for c in self.conds("positive")]
        return max((footprint.needed(shape, frugal=True) for footprint in footprints), default=0)

    def _reserve(
        self, executor: Executor, patcher: Patcher, shape: torch.Size, *args: Any, **kwargs: Any
    ) -> Any:
        """A method's pass and the sampler's never run together, so the larger need is kept."""
        needed = max(request.memory(self, shape) for request in self.report.facts)
        own = patcher.model.memory_required
        with swapped(
            vars(patcher.model), "memory_required", lambda *a, **k: max(own(*a, **k), needed)
        ):
            prepared = executor(patcher, shape, *args, **kwargs)
        if any(request.changes_layers for request in self.report.facts):
            later = partial(_as_if_hooked, patcher.model.extra_conds)
            self._preparing.enter_context(swapped(vars(patcher.model), "extra_conds", later))
        return prepared

    def _sample(
        self,
        executor: Executor,
        guider: Guider,
        sigmas: Tensor,
        extra: dict[str, Any],
        callback: Any,
        noise: Tensor,
        latent: Tensor,
        mask: Tensor | None,
        *rest: Any,
    ) -> Any:
        self._preparing.close()
        self._steps = steps = Steps(executor.class_obj, sigmas)
        self.unmovable, callback = steps.unmovable, steps.counting(callback)
        self.sigmas, self.noise, self.latent, self.mask = sigmas, noise, latent, mask
        self.options, self.is_full = extra["model_options"], Sampler().max_denoise(guider, sigmas)
        self._tell_copies_apart()
        self._methods = [method for request in self.report.facts for method in request.start(self)]
        if not self.unmovable and (movers := [m for m in self._methods if m.moves]):

            def move(*step: Any) -> None:
                for method in movers:
                    method.move(*step)

            sampler = steps.hooked(move, self.sampling)
            executor = WrapperExecutor(sampler.sample, sampler, executor.wrappers, executor.idx)
        for method in self._methods:
            noise = method.start_noise(noise)
        samples = executor(guider, sigmas, extra, callback, noise, latent, mask, *rest)
        for method in self._methods:
            method.finish(samples)
        for request in self.report.facts:
            if request.listener is not None:
                request.listener(self.report, request)
        return samples

    def release(self) -> None:
        """The options and the methods refer to the run, which must not keep a model alive."""
        self._preparing.close()
        vars(self).clear()

    def _tell_copies_apart(self) -> None:
        """For a cond's area the host puts a copy, with the same uuid, into the other lists."""
        for name, conds in self.guider.conds.items():
            own = own_conds(self.guider, name)
            for cond in conds or []:
                if not any(cond is other for other in own):
                    cond["uuid"] = uuid4()

    def _apply_model(
        self,
        executor: Executor,
        x: Tensor,
        sigma: Tensor,
        concat: Any,
        text: Tensor | None,
        control: Any,
        options: Options,
        **more: Any,
    ) -> Tensor:
        if self._methods and (text is not None or "txt_states" in more):  # Flux.3's text
            # With several GPUs, each has its own copy of the network.
            is_own = executor.class_obj is self.patcher.model
            architecture = self.architecture if is_own else architecture_of(executor.class_obj)
            c = more | {"c_crossattn": text, "transformer_options": options}
            call = ModelCall(architecture, x, sigma, c, self.family.pads_left)
            if taps := self.taps(call):
                c["transformer_options"] = copy_nested_dicts(options)
                with tapped(call, taps), reachable(architecture, call.options):
                    return executor(x, sigma, concat, text, control, call.options, **more)
        return executor(x, sigma, concat, text, control, options, **more)


def _as_if_hooked(extra_conds: Callable[..., Any], /, **cond: Any) -> Any:
    """Flux.3 and MOSS run some blocks once before sampling, unless a hook may change them."""
    return extra_conds(**cond | {"hooks": cond.get("hooks") or HookGroup()})


def own_conds(guider: Guider, name: str) -> list[Cond]:
    """One of a guider's lists, less the copies that the host adds for the others' areas."""
    own = {cond["uuid"] for cond in guider.original_conds.get(name, [])}
    return [cond for cond in guider.conds.get(name) or [] if cond["uuid"] in own]
