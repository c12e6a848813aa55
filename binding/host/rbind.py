"""The R-Bind model patch: it sets up a guided run inside the host's sampling."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from ..errors import BindingError
from ..guidance.presets import Plan, Preset, Settings, make_plan
from ..guidance.report import Report
from .conditioning import NO_BINDINGS, positive_bindings
from .families import Family, family_of
from .gradient import CutPass
from .layers import choose_blocks
from .memory import Footprint
from .run import Run
from .samplers import with_step_hook

_KEY = "semantic_binding"


def without_rbind(model: Any) -> Any:
    """A clone with no R-Bind patch."""
    clone = model.clone()
    for kind in (WrappersMP.PREPARE_SAMPLING, WrappersMP.SAMPLER_SAMPLE):
        clone.remove_wrappers_with_key(kind, _KEY)
    return clone


def patch_model(
    model: Any, preset: Preset, strength: float, settings: Settings, report: Report | None = None
) -> Any:
    """A clone that samples with R-Bind, in place of any earlier R-Bind patch.

    With a `report`, the run writes to it and conditioning without bindings is an error.
    Without one, both go to the log.
    """
    patched = without_rbind(model)
    if strength == 0:
        if report is not None:
            report.lines.append("Not guided: strength is 0.")
        return patched
    family = family_of(model)
    layers = settings.layers or (preset.paper_layers and family.paper_layers) or family.layers
    # A bad choice of layers fails here, at its node, before any model is loaded.
    choose_blocks(model.model.diffusion_model, family, layers)
    plan = make_plan(preset, strength, settings, family.window, family.default_step)
    patch = _Patch(family, layers, plan, report)
    patched.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, _KEY, patch.reserve_memory)
    patched.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY, patch.sample)
    return patched


@dataclass(frozen=True)
class _Patch:
    """Settings alone. The bindings come with each run's conditioning."""

    family: Family
    layers: str
    plan: Plan
    report: Report | None

    def reserve_memory(
        self, executor: Any, patcher: Any, shape: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The host sizes its reserve by the batch, so name one as large as a frugal pass."""
        model = patcher.model
        *_, last = choose_blocks(model.diffusion_model, self.family, self.layers).values()
        needed = Footprint(model, self.family, last).needed(shape, frugal=True)
        batch = max(shape[0], math.ceil(needed / model.memory_required([1, *shape[1:]])))
        return executor(patcher, torch.Size([batch, *shape[1:]]), *args, **kwargs)

    def sample(
        self,
        executor: Any,
        guider: Any,
        sigmas: Tensor,
        extra: dict[str, Any],
        callback: Any,
        noise: Tensor,
        latent: Tensor,
        mask: Tensor | None,
        *rest: Any,
    ) -> Any:
        report = self.report or Report()
        run = self._prepare(guider, sigmas, report)
        if run is None:
            samples = executor(guider, sigmas, extra, callback, noise, latent, mask, *rest)
        else:
            sampler = with_step_hook(executor.class_obj, run.guide)
            if run.candidates > 1 and mask is None and noise.any() and not latent.any():
                is_full = sampler.max_denoise(guider, sigmas)
                noise = run.choose_noise(noise, sigmas[0], is_full, extra["model_options"])
            inner = WrapperExecutor(sampler.sample, sampler, executor.wrappers, executor.idx + 1)
            samples = inner.execute(guider, sigmas, extra, callback, noise, latent, mask, *rest)
            run.write(report, self.family.name, len(sigmas) - 1)
        if self.report is None:
            logging.info("R-Bind: %s", report)
        return samples

    def _prepare(self, guider: Any, sigmas: Tensor, report: Report) -> Run | None:
        """The run, or None with the reason in the report."""
        found = positive_bindings(guider)
        if found is None:
            if self.report is not None:
                raise BindingError(NO_BINDINGS)
            report.lines.append(f"Not guided. {NO_BINDINGS}")
            return None
        bound, notes = found
        report.lines += notes
        sampling = guider.inner_model.model_sampling
        updates = self.plan.schedule(_noise_over_signal(sampling, sigmas[:-1]))
        if not bound:
            report.lines.insert(0, "Not guided: there is nothing to bind.")
            return None
        if not updates:
            report.lines.insert(
                0,
                "Not guided: this run starts with too little noise to change the layout. "
                "The paper preset, or a window in R-Bind Settings, guides it all the same.",
            )
            return None
        limit = self.plan.preset.max_entities
        chosen = [(cond, *targets.most_useful(limit)) for cond, targets in bound]
        if left := [name for _, _, names in chosen for name in names]:
            report.lines.append(
                f"Left out, to keep to the {limit} most useful entities: {', '.join(left)}. Remove "
                "others in Edit Bindings to make room; the paper preset binds them all."
            )
        cut = CutPass(guider.model_patcher, self.family, self.layers)
        return Run(self.plan, sampling, cut, [(c, targets) for c, targets, _ in chosen], updates)


def _noise_over_signal(sampling: Any, sigmas: Tensor) -> list[float]:
    column = sigmas[:, None]
    signal = sampling.noise_scaling(sigmas, torch.zeros_like(column), torch.ones_like(column))
    return (column / signal.clamp_min(0)).flatten().tolist()
