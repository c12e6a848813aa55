"""R-Bind: gradient steps on the latent, from losses on attention. `RBind.move` is Algorithm 1."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import BindingError
from ..guidance.objective import Objective
from ..guidance.presets import Plan, Preset, Settings, make_plan
from ..host.autograd.gradient import GradientPass
from ..host.models import architecture_of
from ..host.models.architecture import block_names
from ..host.models.families import family_of
from ..host.refusal import NoGradient
from ..host.sampling.joining import model_with
from ..host.sampling.method import Listener, Method, Overridden, Request
from ..host.sampling.origin import Origin, origin_of
from ..host.sampling.progress import goes_on, noise_progress, step_shares
from ..host.sampling.run import Run
from ..host.sampling.shares import shares_of
from ..host.text.conditioning import NO_BINDINGS, Bound, bound_in
from ..host.types import Cond, Patcher
from .noise import NoiseChoice
from .rbind_facts import Guided, LeftOut, NotGuided, Refused, Unmovable
from .regions import offered_regions


@dataclass(eq=False)
class _Prompt:
    cond: Cond
    objective: Objective
    has_acted: bool = False

    def differentiate(
        self,
        cut: GradientPass,
        x: Tensor,
        sigma: Tensor,
        call: dict[str, Any],
        losses: defaultdict[str, float],
    ) -> tuple[Tensor, Tensor]:
        """The gradient and each image's loss. Each term's batch mean is added to `losses`."""
        found = cut.gradient(self.cond, self.objective, x, sigma, call["model_options"])
        assert found is not None
        self.has_acted, (gradient, parts) = True, found
        for term, value in zip(self.objective.terms, parts.nanmean(0).tolist(), strict=True):
            losses[term.name] += value
        return gradient, parts @ self.objective.weights


class RBind(Method):
    moves = True

    def __init__(
        self,
        run: Run,
        request: "RBindRequest",
        plan: Plan,
        prompts: list[_Prompt],
        updates: dict[int, int],
    ) -> None:
        """`updates` gives their number for each guided step."""
        self._run, self._request, self._plan, self._updates = run, request, plan, updates
        self._prompts, self._reading = prompts, run.reading_pass(request.layers)
        self._pass = GradientPass(self._reading)
        self._losses: list[tuple[int, dict[str, float]]] = []
        self._moves: list[int] = []
        self._was_refused = False
        self._skipped = torch.zeros(len(run.noise), dtype=torch.long)

    def move(self, step: int, x: Tensor, sigma: Tensor, call: dict[str, Any]) -> None:
        """Algorithm 1, lines 5 to 11. The sampler then takes its usual step from x."""
        if step not in self._updates or not (active := self._active(x, sigma)):
            return
        # The paper's z is the unit-variance latent that the network sees: x * input_scale.
        input_scale = self._run.sampling.calculate_input(sigma[0], torch.ones_like(sigma[0]))
        mask = 1 if call.get("denoise_mask") is None else call["denoise_mask"]
        with self._unless_refused():
            for _ in range(self._updates[step]):  # lines 5 and 6: T1 updates
                total, losses = torch.zeros_like(x), defaultdict[str, float](float)
                for prompt, share in active:
                    # Lines 7 to 9: run the model for its attention A, and differentiate the loss.
                    gradient, loss = prompt.differentiate(self._pass, x, sigma, call, losses)
                    move, finite = self._plan.step.move(
                        gradient * mask, loss, sigma[0], input_scale
                    )
                    total += share * move
                    self._skipped += ~finite.cpu()
                self._losses.append((step, dict(losses)))
                if not total.any():
                    return
                x -= total  # line 10: z <- z - alpha * gradient
                self._moves.append(step)

    def first_loss(self, x: Tensor) -> Tensor | None:
        """Each image's loss (B,) at the run's first step. None if there is none to go by."""
        sigma, losses = self._run.sigmas[0].expand(len(x)), []
        with self._unless_refused():
            for prompt, share in self._active(x, sigma):
                attention = self._reading.attention(prompt.cond, x, sigma, self._run.options)
                assert attention is not None
                losses.append(share.flatten(1).mean(1) * prompt.objective(attention).total)
        return torch.stack(losses).sum(0) if losses else None

    @contextmanager
    def _unless_refused(self) -> Iterator[None]:
        """The run goes on without R-Bind."""
        try:
            yield
        except NoGradient as refusal:
            self._run.record(self._request, Refused(refusal.cause, refusal.advice))
            self._was_refused = True

    def _active(self, x: Tensor, sigma: Tensor) -> list[tuple[_Prompt, Tensor]]:
        """The prompts that count at this noise level, and how much at each element of x."""
        shares = {} if self._was_refused else shares_of(self._run.conds("positive"), x, sigma)
        pairs = ((prompt, shares.get(prompt.cond["uuid"])) for prompt in self._prompts)
        return [(prompt, share) for prompt, share in pairs if share is not None and share.any()]

    def finish(self, samples: Tensor) -> None:
        run = self._run
        if not self._losses:
            if not self._was_refused:
                run.record(self._request, NotGuided.OUT_OF_TIME_RANGE)
            return
        aims, missed = defaultdict[str, list[str]](list), list[str]()
        for prompt in self._prompts:
            for term in prompt.objective.terms:
                (aims[term.name] if prompt.has_acted else missed).extend(term.aims)
        guided = Guided(
            family=run.family.name,
            blocks=block_names(self._reading.sites),
            plan=self._plan,
            aims=aims,
            missed=missed,
            steps=len(run.sigmas) - 1,
            losses=self._losses,
            moves=self._moves,
            was_frugal=self._pass.frugal,
            skipped=self._skipped.tolist(),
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
        bound = bound_in(run.conds("positive"))
        if bound is None or not _prompts(self.plan, bound, torch.device("cpu"))[0]:
            return 0
        return run.gradient_memory(self.layers, shape)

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
        regions = offered_regions(run, self, min(plan.strength, 1)) if plan.preset.regions else ()
        prompts, left = _prompts(plan, bound, run.device)
        if not prompts:
            return *regions, *idle(_why_nothing(plan, bound))
        if isinstance(updates := _schedule(run, plan), NotGuided):
            return *regions, *idle(updates)
        if run.unmovable:
            return *regions, *idle(Unmovable(run.unmovable))
        if left:
            run.record(self, LeftOut(plan.preset.max_entities, left))
        rbind = RBind(run, self, plan, prompts, updates)
        return *regions, NoiseChoice(run, self, plan.candidates, rbind.first_loss), rbind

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
    layers = settings.layers or family.layers_for(architecture, preset.paper_layers)
    architecture.choose(layers)  # a bad choice fails here, at its node, before any model is loaded
    plan = make_plan(preset, strength, settings, family.window, family.default_step)
    return model_with(model, RBindRequest(plan, layers, needs_bindings, listener=listener))


def _prompts(plan: Plan, bound: Bound, device: torch.device) -> tuple[list[_Prompt], list[str]]:
    """Those that give a term something to do, and the entities that are left out of them."""
    prompts, left = [], []
    for cond, targets in bound.targets:
        targets, names = targets.most_useful(plan.preset.max_entities)
        if (objective := plan.objective(targets, device)).terms:
            prompts.append(_Prompt(cond, objective))
            left += names
    return prompts, left


def _schedule(run: Run, plan: Plan) -> dict[int, int] | NotGuided:
    """The number of updates in each guided step."""
    steps = len(run.sigmas) - 1
    if plan.settings.window and run.latent.any() and not goes_on(run):
        return plan.in_window([step / steps for step in range(steps)])
    if not goes_on(run) and origin_of(run) is Origin.SETTLED_PICTURE:
        return NotGuided.SECOND_PASS
    if plan.window is None:
        return plan.at_marks(noise_progress(run)) or NotGuided.OUT_OF_WINDOW
    return plan.in_window(step_shares(run)) or NotGuided.OUT_OF_WINDOW


def _why_nothing(plan: Plan, bound: Bound) -> NotGuided:
    terms, cpu = plan.preset.terms, torch.device("cpu")
    if any(Objective(targets, terms, {}, cpu).terms for _, targets in bound.targets):
        return NotGuided.WEIGHTS_ARE_0
    return NotGuided.NOTHING_TO_PART if bound.targets else NotGuided.NOTHING_TO_BIND
