"""The regions during one run: reading the nouns' maps, and biasing attention by the shares."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..guidance.bias import Bias
from ..guidance.cast import Cast, Cue, marks_of
from ..guidance.regions import WINDOW, Regions, State, noun_maps, resized
from ..host.attention.attending import Attention, Mixture
from ..host.attention.calls import ModelCall
from ..host.attention.taps import Tap
from ..host.attention.texts import OtherTexts
from ..host.models import contexts
from ..host.models.architecture import Site
from ..host.sampling.method import Method, Request
from ..host.sampling.origin import Origin, origin_of
from ..host.sampling.run import Run
from ..host.swap import swapped
from ..host.text.conditioning import Bindings, area_of
from ..host.types import Cond, Conditioning

_CLEAR = 0.3  # a member that leads by less than this everywhere has no region


class NoRegions(Enum):
    STRENGTH_IS_0 = auto()
    NO_SUBJECT = auto()
    ONE_SUBJECT = auto()
    SECOND_PASS = auto()
    TOO_LATE = auto()
    NOT_POSITIVE = auto()
    BOUND_AGAIN = auto()
    CHANGED = auto()
    NEVER_CALLED = auto()
    OTHER_TOKENS = auto()
    NOT_TOLD_APART = auto()


@dataclass(frozen=True)
class Placed:
    """How one subject got its region."""

    name: str
    cue: Cue
    has_region: bool
    by_attention: bool  # the model's attention told it apart from the others


@dataclass(frozen=True, eq=False)
class Shared:
    subjects: list[Placed]
    shares: Tensor  # (B, S, h, w), as last used; a further member stands for nobody
    steps: int
    of_steps: int
    kept_picture: bool  # the run started from a picture, so no prior was used


@dataclass(frozen=True, eq=False)
class Prepared:
    """What the regions need of a prompt, kept in a conditioning."""

    cast: Cast
    apart: Conditioning  # per subject: the prompt encoded without the other subjects
    # If LoRAs change the text encoder: the prompt as it is sampled, then as each subject's have it.
    variants: Conditioning = field(default_factory=list)
    paused: deque["_Paused"] = field(default_factory=lambda: deque(maxlen=16))


@dataclass(frozen=True, eq=False)
class _Paused:
    """A run that ended half way, for the sampler node that goes on with it."""

    sample: Tensor  # of its latent
    has_prior: bool
    states: list[State | None]

    @staticmethod
    def sample_of(latent: Tensor) -> Tensor:
        return latent.flatten()[:: latent.numel() // 256 + 1].float().cpu().clone()

    def goes_on_in(self, run: Run) -> bool:
        sample = self.sample_of(run.latent)
        is_same = sample.shape == self.sample.shape and sample.allclose(self.sample, 1e-3, 1e-3)
        return is_same and not run.noise.any()


Own = list[tuple[Cond, Bindings, Prepared]]


def paused_for(run: Run, prepared: Prepared) -> _Paused | None:
    return next((paused for paused in reversed(prepared.paused) if paused.goes_on_in(run)), None)


def start_regions(run: Run, request: Request, strength: float, own: Own) -> list["Sharer"]:
    live = [(cond, b, prepared) for cond, b, prepared in own if b.holds_for(cond["cross_attn"])]
    paused = paused_for(run, live[0][2]) if live else None
    end = run.sampling.percent_to_sigma(WINDOW)
    if not live:
        why = NoRegions.CHANGED
    elif paused is None and (origin := origin_of(run)) is Origin.SETTLED_PICTURE:
        why = NoRegions.SECOND_PASS
    elif len(run.sigmas) < 2 or run.sigmas[0] <= end:
        why = NoRegions.TOO_LATE
    else:
        has_prior = paused.has_prior if paused else origin is Origin.NOISE
        parts = [Part(run, cond, b.offset, prepared, has_prior) for cond, b, prepared in live]
        for part, state in zip(parts, paused.states if paused else (), strict=False):
            part.state = state and _moved(state, run.device)
        return [Sharer(run, request, strength, parts, end, live[0][2].paused)]
    run.record(request, why)
    return []


class Part:
    """One prompt's regions in one cond."""

    def __init__(
        self, run: Run, cond: Cond, offset: int, prepared: Prepared, has_prior: bool
    ) -> None:
        self.cond, self.offset, self.has_prior = cond, offset, has_prior
        # An edit model takes its layout from the reference image, where anyone may stand first.
        cast = replace(prepared.cast, is_ordered=not cond.get("reference_latents"))
        device = run.device
        self.size = area_of(cond, run.noise)
        self.cast = cast.with_rest() if has_prior else cast.in_picture(self.size)
        self.regions = Regions(self.cast, self.size, has_prior, device)
        self.apart = contexts(run.patcher, run.architecture, prepared.apart)
        self.others = (
            OtherTexts(self.apart, run.patcher.load_device)
            if self.apart and not self.regions.is_free.all()
            else None
        )
        # Per member, its noun and the words that are biased.
        members = self.cast.members
        marks = marks_of([m.noun for m in members] + [m.words for m in members]).unflatten(
            0, (2, -1)
        )
        marks[1] -= marks[0] * self.regions.is_free[:, None]
        self.marks = marks.to(device)
        self.state: State | None = None
        self.read_at: float | None = None  # the noise level of the last maps
        self.acted_at: set[float] = set()
        self.has_misfit = False
        self.has_loras = False  # with regions
        self.is_reading_apart = False  # the site's layers are given `apart` at this moment

    def fact(self, sigmas: list[float]) -> object:
        if not self.acted_at or self.state is None:
            return NoRegions.OTHER_TOKENS if self.has_misfit else NoRegions.NEVER_CALLED
        shares, _, _, trust = _moved(self.state, torch.device("cpu"))
        leads = shares.amax((0, 2, 3)) * shares.shape[1] - 1
        trusted = [False] * len(leads) if trust is None else (trust.amax(2).mean(0) > 0.5).tolist()
        cues = self.regions.cues.amax(1).tolist()
        subjects = [
            Placed(member.name, Cue(cue), bool(lead > _CLEAR), by_attention)
            for member, cue, lead, by_attention in zip(
                self.cast.members, cues, leads, trusted, strict=True
            )
            if member.name
        ]
        if leads.max() < 1e-3:
            return NoRegions.NOT_TOLD_APART
        # A model call belongs to the last step that starts at or above its noise level.
        steps = len({max(sum(start >= at for start in sigmas[:-1]), 1) for at in self.acted_at})
        return Shared(subjects, shares, steps, len(sigmas) - 1, not self.has_prior)


class Sharer(Method):
    def __init__(
        self,
        run: Run,
        request: Request,
        strength: float,
        parts: list[Part],
        end: float,
        pauses: deque[_Paused],
    ) -> None:
        self.run, self.request, self.strength, self.parts = run, request, strength, parts
        self._end, self._pauses = end, pauses
        defaults = run.family.regions_for(run.architecture)
        self.gains, sites = defaults.gains, run.architecture.choose(defaults.layers)
        self.located_at = {(site.block, site.depth) for site in sites}

    def taps(self, call: ModelCall) -> Sequence[Tap]:
        if (sigma := self.run.noise_level(call)) <= self._end:
            return ()
        taps = []
        for part in self.parts:
            if (rows := call.rows_of(part.cond)) is None:
                continue
            marks = call.over_text(part.cond, part.marks, part.offset)
            is_whole = call.inputs.size == part.size and len(call.x[rows]) == len(self.run.noise)
            if marks is None or not is_whole:  # such as a tile
                part.has_misfit = True
                continue
            # Some guiders call the model again in a step, with a part of it disturbed.
            reads = not call.is_aside and part.read_at != sigma
            part.read_at = sigma if reads else part.read_at
            taps.append(_Sharing(self, part, call, rows, marks, reads))
        return taps

    def finish(self, samples: Tensor) -> None:
        run, cpu = self.run, torch.device("cpu")
        run.record(self.request, *(part.fact(run.sigmas.tolist()) for part in self.parts))
        if run.sigmas[-1] > 0:
            states = [part.state and _moved(part.state, cpu) for part in self.parts]
            paused = _Paused(_Paused.sample_of(samples), self.parts[0].has_prior, states)
            self._pauses.append(paused)


class _Sharing(Tap):
    """Reads the nouns' maps at some sites, and biases every site by the latest shares."""

    def __init__(
        self,
        method: Sharer,
        part: Part,
        call: ModelCall,
        rows: slice,
        marks: Tensor,
        reads: bool,
    ) -> None:
        self._method, self._part, self._rows, self._batch = method, part, rows, len(call.x)
        self._nouns, self._words = marks[0], marks[1].expand(self._batch, -1, -1)
        self.changes, self._is_aside = set(call.architecture.sites), call.is_aside
        self._located_at = method.located_at if reads else ()
        self._before = part.state = part.state or part.regions.start()
        self._maps: list[Tensor] = []
        self._by_grid: dict[tuple[int, int], tuple[Bias, Mixture]] = {}

    def change(self, attention: Attention) -> Attention:
        part, layout = self._part, attention.layout
        if (attention.site.block, attention.site.depth) in self._located_at:
            q, k, mask = attention.rows(self._rows)
            self._maps.append(
                resized(noun_maps(q, k, mask, layout, self._nouns), part.regions.size)
            )
            part.state = part.regions.after(self._before, torch.stack(self._maps).mean(0))
            self._by_grid.clear()
        if layout.grid not in self._by_grid:
            self._by_grid[layout.grid] = self._effects(layout.grid, attention.q)
        bias, mixture = self._by_grid[layout.grid]
        if part.read_at is not None and not self._is_aside:
            part.acted_at.add(part.read_at)
        if part.others is None:
            return attention.biased(bias)
        with swapped(vars(part), "is_reading_apart", True):
            keys = part.others.keys(attention, not part.has_loras and not part.cond.get("hooks"))
        return attention.biased(bias, (keys, mixture))

    def misfit(self, site: Site, expected: str, found: str) -> None:
        self._part.has_misfit = True

    def _effects(self, grid: tuple[int, int], like: Tensor) -> tuple[Bias, Mixture]:
        """The bias, and the weights of the subjects' own encodings. Other rows get 0."""
        part, rows = self._part, self._rows
        assert part.state is not None
        state, cfg = part.state.on(grid), self._method.run.cfg
        both = state.shares.new_zeros(2, self._batch, *state.shares.shape[1:])
        both[0, rows] = part.regions.gains(state, self._method.gains, cfg)
        # A LoRA has learnt its character alone, so nothing more may speak for a single figure.
        both[1, rows] = part.regions.blend(state.shares, 1 if part.has_loras else cfg)
        gains, weights = self._method.strength * both.flatten(3)
        weights = weights[:, : len(part.apart), :, None].to(like)
        return Bias(gains, self._words), Mixture(rows, weights[rows].unbind(1), weights.sum(1))


def _moved(state: State, device: torch.device) -> State:
    return tree_map_only(Tensor, lambda part: part.to(device), state)
