"""Presets, the user's overrides, and the plan that they make with a model's defaults."""

import math
from dataclasses import dataclass, replace

from .step import Step


@dataclass(frozen=True)
class Preset:
    updates: int
    window_share: float  # of the model's own window
    min_noise: float  # noise over signal, below which the layout is settled


# 1.7 is just above the middle of Stable Diffusion's schedule: a pass at denoise 0.5 is left alone.
PRESETS = {
    "balanced": Preset(updates=2, window_share=1.0, min_noise=1.7),
    "fast": Preset(updates=1, window_share=0.5, min_noise=1.7),
    "paper": Preset(updates=2, window_share=1.0, min_noise=0.0),
}


@dataclass(frozen=True)
class Settings:
    """R-Bind Settings. None leaves a value to the preset and the model."""

    weights: tuple[float, ...] = (1.0, 1.0, 1.0)  # focus, attribute, relation
    window: float | None = None
    updates: int | None = None
    step: Step | None = None
    layers: str | None = None


@dataclass(frozen=True)
class Plan:
    weights: tuple[float, ...]
    window: float
    min_noise: float
    updates: int
    step: Step

    def guided_steps(self, noise_over_signal: list[float]) -> list[int]:
        """The steps of a run to guide, given each step's noise level."""
        count = math.ceil(round(self.window * len(noise_over_signal), 6))
        return [i for i, noise in enumerate(noise_over_signal[:count]) if noise > self.min_noise]


def make_plan(
    preset: Preset, strength: float, settings: Settings, window: float, step: Step
) -> Plan:
    """`window` and `step` are the model's defaults. A window that the user set is kept whole."""
    step = settings.step or step
    return Plan(
        weights=settings.weights,
        window=settings.window or window * preset.window_share,
        min_noise=0.0 if settings.window else preset.min_noise,
        updates=settings.updates or preset.updates,
        step=replace(step, size=step.size * strength),
    )
