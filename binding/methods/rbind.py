"""R-Bind: gradient steps on the latent, from losses on attention. `RBind.move` is Algorithm 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from ..errors import BindingError
from ..guidance.presets import Plan, Preset, Settings, make_plan
from ..guidance.targets import Targets
from ..host.autograd.gradient import GradientPass
from ..host.autograd.memory import Footprint
from ..host.models import architecture_of
from ..host.models.architecture import block_names
from ..host.models.families import family_of
from ..host.sampling.joining import model_with
from ..host.sampling.method import Listener, Method, Overridden, Request
from ..host.sampling.run import Run
from ..host.text.conditioning import NO_BINDINGS, bound_in
from ..host.types import Cond, Patcher
from .noise import NoiseChoice


class NotGuided(Enum):
    STRENGTH_IS_0 = auto()
    NO_BINDINGS = auto()
    NOTHING_TO_BIND = auto()
    TOO_LITTLE_NOISE = auto()
    OUT_OF_TIME_RANGE = auto()


@dataclass(frozen=True)
class LeftOut:
    limit: int | None
    entities: list[str]


@dataclass(frozen=True)
class Guided:
    family: str
    blocks: list[str]
    targets: list[Targets]
    steps: int  # of the whole run
    losses: list[tuple[int, dict[str, float]]]  # per update: its step, and each term's batch mean
    idle: int  # steps that ended early, with nothing left to move
    was_frugal: bool
    skipped: list[int]  # per image, the updates whose gradient was not finite


class RBind(Method):
    moves = True

    def __init__(
        self,
        run: Run,
        request: "RBindRequest",
        plan: Plan,
        bound: list[tuple[Cond, Targets]],
        updates: dict[int, int],
    ) -> None:
        """`updates` gives their number for each guided step."""
        self._run, self._request, self._plan, self._updates = run, request, plan, updates
        self._targets = [targets for _, targets in bound]
        # Lines 8 and 9: the sum of the focus, attribute and relation losses.
        self._losses = [(cond, plan.objective(targets)) for cond, targets in bound]
        self._reading = run.reading_pass(request.layers)
        self._pass = GradientPass(self._reading)
        self._done: list[tuple[int, Tensor, Tensor]] = []  # step, losses (B, n), finite (B,)
        self._idle = 0

    def move(self, step: int, x: Tensor, sigma: Tensor, call: dict[str, Any]) -> None:
        """Algorithm 1, lines 5 to 11. The sampler then takes its usual step from x."""
        # The paper's z is the unit-variance latent that the network sees: x * input_scale.
        input_scale = self._run.sampling.calculate_input(sigma[0], torch.ones_like(sigma[0]))
        for _ in range(self._updates.get(step, 0)):  # lines 5 and 6: T1 updates, or none
            # Lines 7 to 9: run the model for its attention A, and differentiate the loss on A.
            passes = (
                self._pass.gradient(*L, x, sigma, call["model_options"]) for L in self._losses
            )
            active = [found for found in passes if found is not None]
            if not active:
                return
            gradient, losses = (torch.stack(part).sum(0) for part in zip(*active, strict=True))
            if call.get("denoise_mask") is not None:
                gradient = gradient * call["denoise_mask"]
            # Line 10: z <- z - alpha * gradient.
            move, finite = self._plan.step.move(gradient, sigma[0], input_scale)
            x -= move
            self._done.append((step, losses, finite))
            if not gradient.any():
                self._idle += 1
                return

    def first_loss(self, x: Tensor) -> Tensor:
        """Each image's loss (B,) at the run's first step."""
        total, sigma = x.new_zeros(len(x)), self._run.sigmas[0].expand(len(x))
        for cond, loss in self._losses:
            attention = self._reading.attention(cond, x, sigma, self._run.options)
            if attention is not None:
                total += loss(attention)[0]
        return total

    def finish(self, samples: Tensor) -> None:
        run, names = self._run, [term.name for term in self._plan.preset.terms]
        if not self._done:
            run.record(self._request, NotGuided.OUT_OF_TIME_RANGE)
            return
        guided = Guided(
            family=run.family.name,
            blocks=block_names(self._reading.sites),
            targets=self._targets,
            steps=len(run.sigmas) - 1,
            losses=[
                (step, dict(zip(names, losses.nanmean(0).tolist(), strict=True)))
                for step, losses, _ in self._done
            ],
            idle=self._idle,
            was_frugal=self._pass.frugal,
            skipped=(~torch.stack([finite for _, _, finite in self._done])).sum(0).tolist(),
        )
        run.record(self._request, guided)


@dataclass(frozen=True, eq=False)
class RBindRequest(Request):
    """Settings alone. The bindings come with each run's conditioning."""

    order = 30
    plan: Plan | None  # None at strength 0
    layers: str = ""
    needs_bindings: bool = False  # conditioning without them is an error

    def memory(self, run: Run, shape: torch.Size) -> int:
        if self.plan is None or self._is_overridden(run):
            return 0
        last = run.architecture.choose(self.layers)[-1]
        return Footprint(run.patcher.model, run.architecture, last).needed(shape, frugal=True)

    def start(self, run: Run) -> Sequence[Method]:
        def idle(why: object) -> Sequence[Method]:
            run.record(self, why)
            return ()

        if self._is_overridden(run):
            return idle(Overridden())
        if (plan := self.plan) is None:
            return idle(NotGuided.STRENGTH_IS_0)
        if (bound := bound_in(run.conds("positive"))) is None:
            if self.needs_bindings:
                raise BindingError(NO_BINDINGS)
            return idle(NotGuided.NO_BINDINGS)
        run.record(self, bound)
        if not bound.targets:
            return idle(NotGuided.NOTHING_TO_BIND)
        if not (updates := plan.schedule(_noise_over_signal(run))):
            return idle(NotGuided.TOO_LITTLE_NOISE)
        limit = plan.preset.max_entities
        chosen = [(cond, *targets.most_useful(limit)) for cond, targets in bound.targets]
        if left := [name for _, _, names in chosen for name in names]:
            run.record(self, LeftOut(limit, left))
        rbind = RBind(run, self, plan, [(cond, targets) for cond, targets, _ in chosen], updates)
        return NoiseChoice(run, self, plan.noise_candidates(updates), rbind.first_loss), rbind

    def _is_overridden(self, run: Run) -> bool:
        return [r for r in run.report.facts if isinstance(r, RBindRequest)][-1] is not self


def with_rbind(
    model: Patcher,
    preset: Preset,
    strength: float,
    settings: Settings,
    listener: Listener | None = None,
    needs_bindings: bool = False,
) -> Patcher:
    """A clone that samples with R-Bind, in place of any earlier R-Bind."""
    if strength == 0:
        return model_with(model, RBindRequest(None, listener=listener))
    family, architecture = family_of(model), architecture_of(model)
    papers = family.paper_layers if preset.paper_layers else None
    layers = settings.layers or papers or family.layers or architecture.default_layers
    architecture.choose(layers)  # a bad choice fails here, at its node, before any model is loaded
    plan = make_plan(preset, strength, settings, family.window, family.default_step)
    return model_with(model, RBindRequest(plan, layers, needs_bindings, listener=listener))


def _noise_over_signal(run: Run) -> list[float]:
    sigmas, column = run.sigmas[:-1], run.sigmas[:-1, None]
    signal = run.sampling.noise_scaling(sigmas, torch.zeros_like(column), torch.ones_like(column))
    return (column / signal.clamp_min(0)).flatten().tolist()
