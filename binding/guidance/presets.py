"""Presets, the user's overrides, and the plan that they make with a model's defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch

from .objective import Objective, Term
from .paper import PAPER_TERMS
from .step import COMMON_STEP, Step
from .targets import Targets
from .terms import TERMS


@dataclass(frozen=True)
class Preset:
    """The defaults are the paper's, which takes its step, window and layers from the family."""

    terms: tuple[type[Term], ...] = PAPER_TERMS
    step: Step | None = None
    # Shares of the way from noise to picture. A step that passes any of them gets one update.
    marks: tuple[float, ...] | None = None
    updates: int = 2  # in each step of a window
    candidates: int = 1  # start noises to score
    max_entities: int | None = None
    regions: bool = False
    paper_layers: bool = True


_BALANCED = Preset(
    terms=TERMS,
    step=replace(COMMON_STEP, stops=1.5),  # at 1, a loss would only ever come near to 0
    marks=(0.02, 0.07, 0.12, 0.17, 0.22, 0.27),
    max_entities=32,
    regions=True,
    paper_layers=False,
)
PRESETS = {
    "balanced": _BALANCED,
    "fast": replace(_BALANCED, marks=(0.02, 0.12), updates=1),
    "paper": Preset(),
    "best": replace(_BALANCED, candidates=12),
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
    settings: Settings
    strength: float
    window: float | None  # a share of the steps. None where the preset's marks decide.
    step: Step

    @property
    def candidates(self) -> int:
        return self.settings.candidates or self.preset.candidates

    def in_window(self, shares: list[float]) -> dict[int, int]:
        """The updates in each guided step, given the share of all steps that lies before each."""
        assert self.window is not None
        guided = (step for step, share in enumerate(shares) if share < self.window - 1e-6)
        return dict.fromkeys(guided, self.settings.updates or self.preset.updates)

    def at_marks(self, progress: list[float]) -> dict[int, int]:
        """The same, given how far the picture has come at each step's start, and at the end."""
        spans, marks = enumerate(pairwise(progress)), self.preset.marks or ()
        guided = (step for step, (start, end) in spans if any(start <= m < end for m in marks))
        return dict.fromkeys(guided, self.settings.updates or 1)

    def objective(self, targets: Targets, device: torch.device) -> Objective:
        return Objective(targets, self.preset.terms, self.settings.weights, device)


def make_plan(
    preset: Preset, strength: float, settings: Settings, window: float, step: Step
) -> Plan:
    """`window` and `step` are the family's. What the user set is kept as it is."""
    step = settings.step or preset.step or step
    step = replace(step, size=step.size * strength, stops=step.stops * strength)
    own_window = settings.window or (window if preset.marks is None else None)
    return Plan(preset, settings, strength, own_window, step)
