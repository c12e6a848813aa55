"""Presets, the user's overrides, and the plan that they make with a model's defaults."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from .step import Step
from .targets import Targets
from .terms import PAPER_TERMS, TERMS, Losses, Term


@dataclass(frozen=True)
class Preset:
    """The defaults are the paper's."""

    terms: tuple[type[Term], ...] = PAPER_TERMS
    enough: float = math.inf  # a binding whose loss is below minus this holds
    updates: int = 2
    least_updates: int = 0  # in a whole run: a few-step model gets more in each step
    window_share: float = 1.0  # of the model's own window
    min_noise: float = 0.0  # noise over signal, below which the layout is settled
    step_scale: float = 1.0
    candidates: int = 1  # start noises to score, but no more than the run has updates
    max_entities: int | None = None
    paper_layers: bool = True


_IMPROVED = Preset(
    terms=TERMS,
    enough=2.5,
    # Just above the middle of Stable Diffusion's schedule: a pass at denoise 0.5 is left alone.
    min_noise=1.7,
    max_entities=8,
    paper_layers=False,
)
PRESETS = {
    "balanced": replace(_IMPROVED, least_updates=6, window_share=0.7, candidates=12),
    "fast": replace(_IMPROVED, updates=1, least_updates=2, window_share=0.5, step_scale=2.0),
    "paper": Preset(),
}


@dataclass(frozen=True)
class Settings:
    """R-Bind Settings. None leaves a value to the preset and the model."""

    weights: Mapping[str, float] = field(default_factory=dict)  # by term; 1 for the rest
    window: float | None = None
    updates: int | None = None
    step: Step | None = None
    layers: str | None = None
    candidates: int | None = None


@dataclass(frozen=True)
class Plan:
    preset: Preset
    weights: Mapping[str, float]
    window: float
    step: Step
    candidates: int | None  # the user's number

    def schedule(self, noise_over_signal: list[float]) -> dict[int, int]:
        """The number of updates in each guided step, given each step's noise level."""
        preset, count = self.preset, math.ceil(round(self.window * len(noise_over_signal), 6))
        steps = [i for i, noise in enumerate(noise_over_signal[:count]) if noise > preset.min_noise]
        return {i: max(preset.updates, math.ceil(preset.least_updates / len(steps))) for i in steps}

    def noise_candidates(self, schedule: dict[int, int]) -> int:
        return self.candidates or min(self.preset.candidates, sum(schedule.values()))

    def objective(self, targets: Targets) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """From attention (B, h, w, T): each image's weighted loss, and each term's (B, n)."""
        terms = self.preset.terms

        @cache
        def prepared(
            tokens: int, device: torch.device
        ) -> tuple[Callable[[Tensor], Tensor], Tensor]:
            with torch.inference_mode(False):  # the choice of noise may come first
                weights = [float(self.weights.get(term.name, 1)) for term in terms]
                losses = Losses(targets, tokens, device, terms, self.preset.enough)
                return losses, torch.tensor(weights, device=device)

        def evaluate(attention: Tensor) -> tuple[Tensor, Tensor]:
            losses, weights = prepared(attention.shape[-1], attention.device)
            parts = losses(attention)
            return parts @ weights, parts

        return evaluate


def make_plan(
    preset: Preset, strength: float, settings: Settings, window: float, step: Step
) -> Plan:
    """`window` and `step` are the model's defaults. What the user set is kept as it is."""
    if settings.window:
        preset = replace(preset, min_noise=0.0)
    if settings.updates:
        preset = replace(preset, updates=settings.updates, least_updates=0)
    step = settings.step or replace(step, size=step.size * preset.step_scale)
    return Plan(
        preset=preset,
        weights=settings.weights,
        window=settings.window or window * preset.window_share,
        step=replace(step, size=step.size * strength),
        candidates=settings.candidates,
    )
