"""Regions: each subject's words count in its own part of the picture, in the sampler's own pass."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..guidance.cast import Cast, Cue
from ..guidance.maps import Bias
from ..guidance.regions import WINDOW, Regions, State, noun_maps, resized
from ..host.attention.calls import ModelCall
from ..host.attention.taps import Attention, Tap
from ..host.models.architecture import Site
from ..host.sampling.joining import carried, conditioning_with
from ..host.sampling.method import Listener, Method, Request
from ..host.sampling.origin import Origin, origin_of
from ..host.sampling.run import Run
from ..host.text.conditioning import KEY, Bindings, area_of, encode
from ..host.text.subjects import encode_apart, is_parted_by_break, locate_cast
from ..host.text.tokens import Encoded
from ..host.types import Clip, Cond, Conditioning
from ..spec import Spec

MAX_SUBJECTS = 8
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
class TooManySubjects:
    left_out: list[str]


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
    apart: list[Tensor]  # per subject (1, t, C): the prompt encoded without the other subjects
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


@dataclass(frozen=True, eq=False)
class RegionsRequest(Request):
    order = 20
    strength: float

    def start(self, run: Run) -> Sequence[Method]:
        lists = [name for name in run.guider.conds if "negative" not in name]
        conds = [cond for cond in run.conds(*lists) if self in carried(cond)]
        if own := _prepared_by(self, conds):
            return _start(run, self, self.strength, own)
        run.record(self, NoRegions.BOUND_AGAIN if conds else NoRegions.NOT_POSITIVE)
        return ()


_ON_OFFER = RegionsRequest(1.0)  # no conditioning brings it: another method may take it up
_Own = list[tuple[Cond, Bindings, Prepared]]


def offered_regions(run: Run, request: Request, strength: float) -> Sequence[Method]:
    """Regions in another method's name, for the prompts that Bind Prompt does not govern."""
    own = _prepared_by(_ON_OFFER, run.conds("positive"))
    return _start(run, request, strength, own) if own else ()


def _prepared_by(request: Request, conds: list[Cond]) -> _Own:
    return [(c, b, p) for c in conds for b in c.get(KEY, ()) if (p := b.prepared_by(request))]


def _start(run: Run, request: Request, strength: float, own: _Own) -> Sequence[Method]:
    live = [(cond, b, prepared) for cond, b, prepared in own if b.holds_for(cond["cross_attn"])]
    pauses = live[0][2].paused if live else deque()
    paused = next((p for p in reversed(pauses) if p.goes_on_in(run)), None)
    end = run.sampling.percent_to_sigma(WINDOW)
    if not live:
        why = NoRegions.CHANGED
    elif paused is None and (origin := origin_of(run)) is Origin.SETTLED_PICTURE:
        why = NoRegions.SECOND_PASS
    elif len(run.sigmas) < 2 or run.sigmas[0] <= end:
        why = NoRegions.TOO_LATE
    else:
        has_prior = paused.has_prior if paused else origin is Origin.NOISE
        parts = [_Part(run, cond, b.offset, prepared, has_prior) for cond, b, prepared in live]
        for part, state in zip(parts, paused.states if paused else (), strict=False):
            part.state = state and _moved(state, run.noise.device)
        return [_Regions(run, request, strength, parts, end, pauses)]
    run.record(request, why)
    return ()


class _Part:
    """One prompt's regions in one cond."""

    def __init__(
        self, run: Run, cond: Cond, offset: int, prepared: Prepared, has_prior: bool
    ) -> None:
        self.cond, self.offset, self.has_prior = cond, offset, has_prior
        cast, device = prepared.cast, run.noise.device
        self.cast = cast.with_rest() if has_prior or len(cast.members) == 1 else cast
        self.size = area_of(cond, run.noise)
        self.regions = Regions(self.cast, self.size, has_prior, device)
        self.apart = [text.to(device) for text in prepared.apart if run.architecture.is_cross]
        # Per member, its noun and the words that are biased.
        members = self.cast.members
        marks = torch.zeros(2, len(members), 1 + max(max(m.words, default=0) for m in members))
        for at, member in enumerate(members):
            marks[0, at, [*member.noun]] = marks[1, at, [*member.words]] = 1
        marks[1] -= marks[0] * self.regions.is_free[:, None]
        self.marks = marks.to(device)
        self.state: State | None = None
        self.read_at: float | None = None  # the noise level of the last maps
        self.acted_at: set[float] = set()
        self.has_misfit = False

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


class _Regions(Method):
    def __init__(
        self,
        run: Run,
        request: Request,
        strength: float,
        parts: list[_Part],
        end: float,
        pauses: deque[_Paused],
    ) -> None:
        self.run, self.request, self.strength, self.parts = run, request, strength, parts
        self._end, self._pauses = end, pauses
        defaults = run.family.regions_for(run.architecture)
        self.gains, sites = defaults.gains, run.architecture.choose(defaults.layers)
        self.located_at = {(site.block, site.depth) for site in sites}

    def taps(self, call: ModelCall) -> Sequence[Tap]:
        if (sigma := float(call.sigma[0])) <= self._end:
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
        method: _Regions,
        part: _Part,
        call: ModelCall,
        rows: slice,
        marks: Tensor,
        reads: bool,
    ) -> None:
        self._method, self._part, self._rows, self._batch = method, part, rows, len(call.x)
        self._nouns, self._words = marks[0], marks[1].expand(self._batch, -1, -1)
        self.changes = set(call.architecture.sites)
        self._located_at = method.located_at if reads else ()
        self._before = part.state = part.state or part.regions.start()
        self._maps: list[Tensor] = []
        self._by_grid: dict[tuple[int, int], tuple[Bias, Tensor]] = {}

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
            self._by_grid[layout.grid] = self._effects(layout.grid)
        bias, weights = self._by_grid[layout.grid]
        if part.read_at is not None:
            part.acted_at.add(part.read_at)
        is_blended = part.apart and not part.regions.is_free.all()
        return attention.biased(bias).blended(part.apart if is_blended else [], weights)

    def misfit(self, site: Site, expected: str, found: str) -> None:
        self._part.has_misfit = True

    def _effects(self, grid: tuple[int, int]) -> tuple[Bias, Tensor]:
        """The bias, and the weights (B, S, I) of the subjects' own encodings. Other rows get 0."""
        assert self._part.state is not None
        regions, state = self._part.regions, self._part.state.on(grid)
        cfg = self._method.run.cfg
        both = state.shares.new_zeros(2, self._batch, *state.shares.shape[1:])
        both[0, self._rows] = regions.gains(state, self._method.gains, cfg)
        both[1, self._rows] = regions.blend(state.shares, cfg)
        gains, weights = self._method.strength * both.flatten(3)
        return Bias(gains, self._words), weights


def bind(
    clip: Clip,
    spec: Spec,
    strength: float,
    annotate: Conditioning | None = None,
    listener: Listener | None = None,
) -> tuple[Conditioning, list[object]]:
    """The encoded prompt, which brings regions to any sampler if there is anything to do."""
    if why := NoRegions.STRENGTH_IS_0 if strength == 0 else _needless(spec):
        return encode(clip, spec, annotate), [why]
    request = RegionsRequest(strength, listener=listener)
    is_chunked = annotate is None and is_parted_by_break(spec)
    encoded = encode(clip, spec, annotate, is_chunked, partial(_prepare, clip, request))
    rest = [spec.text(subject.noun) for subject in spec.subjects[MAX_SUBJECTS:]]
    return conditioning_with(encoded, request), [TooManySubjects(rest)] if rest else []


def offer(clip: Clip, spec: Spec, annotate: Conditioning | None = None) -> Conditioning:
    """The encoded prompt, which samples as usual until a method asks for its regions."""
    if _needless(spec):
        return encode(clip, spec, annotate)
    return encode(clip, spec, annotate, prepare=partial(_prepare, clip, _ON_OFFER))


def _needless(spec: Spec) -> NoRegions | None:
    if not spec.subjects:
        return NoRegions.NO_SUBJECT
    first, *others = spec.subjects
    return None if others or first.place or first.box else NoRegions.ONE_SUBJECT


def _prepare(clip: Clip, request: Request, bindings: Bindings, encoders: list[Encoded]) -> Bindings:
    spec, subjects = bindings.spec, bindings.spec.subjects[:MAX_SUBJECTS]
    prepared = Prepared(locate_cast(encoders, spec, subjects), encode_apart(clip, spec, subjects))
    return bindings.carrying(request, prepared)


def _moved(state: State, device: torch.device) -> State:
    return tree_map_only(Tensor, lambda part: part.to(device), state)
