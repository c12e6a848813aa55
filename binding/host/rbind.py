"""The model patch, and R-Bind's Algorithm 1 inside the host's sampling."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from ..errors import BindingError
from ..guidance.presets import PRESETS, Plan, Settings, make_plan
from ..guidance.report import Report
from ..guidance.targets import Targets
from .conditioning import positive_bindings
from .families import Family, family_of
from .gradient import GradientPass
from .layers import choose_blocks
from .samplers import with_step_hook

_KEY = "semantic_binding"
_NO_BINDINGS = (
    "The positive conditioning has no bindings. Make it with Extract Bindings and Encode "
    "Bindings, in place of CLIP Text Encode."
)


def patch_model(
    model: Any, preset: str, strength: float, settings: Settings, report: Report | None = None
) -> Any:
    """A clone that samples with R-Bind, in place of any earlier R-Bind patch.

    With a `report`, the run writes to it and conditioning without bindings is an error.
    Without one, both go to the log.
    """
    patched = model.clone()
    patched.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY)
    if strength == 0:
        if report is not None:
            report.lines.append("Not guided: strength is 0.")
        return patched
    family = family_of(model)
    layers = settings.layers or (preset == "paper" and family.paper_layers) or family.layers
    # A bad choice of layers fails here, at its node, before any model is loaded.
    choose_blocks(model.get_model_object("diffusion_model"), family.attention, layers)
    plan = make_plan(PRESETS[preset], strength, settings, family.window, family.default_step)
    patched.add_wrapper_with_key(
        WrappersMP.SAMPLER_SAMPLE, _KEY, _Patch(family, layers, plan, report)
    )
    return patched


@dataclass(frozen=True)
class _Patch:
    """Settings alone. The bindings come with each run's conditioning."""

    family: Family
    layers: str
    plan: Plan
    report: Report | None

    def __call__(
        self, executor: Any, guider: Any, sigmas: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        report = self.report or Report()
        run = self._prepare(guider, sigmas, report)
        if run is None:
            samples = executor(guider, sigmas, *args, **kwargs)
        else:
            sampler = with_step_hook(executor.class_obj, run.guide)
            rest = WrapperExecutor(sampler.sample, sampler, executor.wrappers, executor.idx + 1)
            samples = rest.execute(guider, sigmas, *args, **kwargs)
            run.write(report, self.family)
        if self.report is None:
            logging.info("R-Bind: %s", report)
        return samples

    def _prepare(self, guider: Any, sigmas: Tensor, report: Report) -> "_Run | None":
        """The run, or None with the reason in the report."""
        found = positive_bindings(guider)
        if found is None:
            if self.report is not None:
                raise BindingError(_NO_BINDINGS)
            report.lines.append(f"Not guided. {_NO_BINDINGS}")
            return None
        bound, notes = found
        report.lines += notes
        model = guider.inner_model
        steps = self.plan.guided_steps(_noise_over_signal(model.model_sampling, sigmas[:-1]))
        if not bound:
            report.lines.insert(0, "Not guided: there is nothing to bind.")
        elif not steps:
            report.lines.insert(
                0,
                "Not guided: this run starts with too little noise to change the layout. "
                "The paper preset, or a window in R-Bind Settings, guides it all the same.",
            )
        else:
            gradient = GradientPass(model, self.family.attention, self.layers, self.plan.weights)
            return _Run(self.plan, model.model_sampling, gradient, bound, steps, len(sigmas) - 1)
        return None


def _noise_over_signal(sampling: Any, sigmas: Tensor) -> list[float]:
    column = sigmas[:, None]
    signal = sampling.noise_scaling(sigmas, torch.zeros_like(column), torch.ones_like(column))
    return (column / signal.clamp_min(0)).flatten().tolist()


class _Run:
    """The guidance of one sampling run."""

    def __init__(
        self,
        plan: Plan,
        sampling: Any,
        gradient: GradientPass,
        bound: list[tuple[dict[str, Any], Targets]],
        steps: list[int],
        total: int,
    ) -> None:
        self._plan, self._sampling, self._gradient = plan, sampling, gradient
        self._bound, self._steps, self._total = bound, steps, total
        self._updates: list[tuple[int, Tensor, Tensor]] = []  # step, losses (B, 3), finite (B,)

    def guide(self, step: int, x: Tensor, sigma: Tensor, call: dict[str, Any]) -> None:
        """Algorithm 1, lines 6 to 11."""
        if step not in self._steps:
            return
        input_scale = self._sampling.calculate_input(sigma[0], torch.ones_like(sigma[0]))
        for _ in range(self._plan.updates):
            passes = [self._gradient(*b, x, sigma, call["model_options"]) for b in self._bound]
            if not any(passes):
                return
            gradient, losses = (
                torch.stack(p).sum(0) for p in zip(*filter(None, passes), strict=True)
            )
            if call.get("denoise_mask") is not None:
                gradient = gradient * call["denoise_mask"]
            move, finite = self._plan.step.move(gradient, sigma[0], input_scale)
            x -= move
            self._updates.append((step, losses, finite))

    def write(self, report: Report, family: Family) -> None:
        if not self._updates:
            report.lines.insert(
                0, "Not guided: the time range of the bound conditioning lies outside the window."
            )
            return
        report.losses += [(step, losses.nanmean(0).tolist()) for step, losses, _ in self._updates]
        guided = len({step for step, _, _ in self._updates})
        report.lines[:0] = [
            f"Guided {guided} of {self._total} steps with {len(self._updates)} updates "
            f"({family.name}: {', '.join(self._gradient.blocks)}).",
            *(line for _, targets in self._bound for line in targets.describe()),
        ]
        skipped = (~torch.stack([finite for _, _, finite in self._updates])).sum(0).tolist()
        for image, count in enumerate(skipped, 1):
            if count:
                report.lines.append(
                    f"Image {image}: skipped {count} of the updates, whose gradient was not "
                    "finite. Try the model in bf16 or fp32."
                )
