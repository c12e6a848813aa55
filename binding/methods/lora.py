"""Each subject's LoRAs count in its own region and on its own words, in the sampler's own pass.

Shapes: B batch, S members, L LoRAs, h x w positions, T text tokens.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import Tensor

from ..guidance.cast import Cast
from ..guidance.masks import shared_out
from ..guidance.regions import Regions, resized
from ..host.attention.calls import ModelCall
from ..host.attention.taps import Tap
from ..host.autograd.weights import compute_dtype
from ..host.lora.files import LoraFile
from ..host.lora.layers import Additions
from ..host.lora.positions import Positions, Reach
from ..host.sampling.looking import noised
from ..host.sampling.method import Method
from ..host.sampling.origin import Origin, origin_of
from ..host.sampling.run import Run
from ..host.text.conditioning import area_of
from ..host.types import Cond
from .masks import PROGRESS, figures_in
from .regions import RegionsRequest
from .sharing import NoRegions, Part, Prepared, paused_for, start_regions

MODE={"whole":"mean"}

@dataclass(frozen=True, eq=False)
class Lora:
    member: int
    subject: str
    file: LoraFile  # less its part for the text encoder
    strength: float
    least: float  # that it counts anywhere in the picture: also for what is nobody's
    most: float  # also for its subject's words

    @property
    def is_even(self) -> bool:
        return self.least == self.most


class Where(Enum):
    EVERYWHERE = auto()
    REGION = auto()
    MASK = auto()
    PICTURE = auto()  # where its subject was found
    PROMPT = auto()  # where the prompt puts its subject, who could not be looked for
    MIXED = auto()  # thinly everywhere, since another node tiles the picture
    NOWHERE = auto()


@dataclass(frozen=True)
class Applied:
    file: str
    number: int  # of its subject, from 1
    subject: str
    where: Where
    layers: int = 0
    without_positions: int = 0  # of those
    not_run: int = 0  # further layers, which the model did not call
    unused: int = 0  # tensors of the file


@dataclass(frozen=True, eq=False)
class LorasRequest(RegionsRequest):
    loras: tuple[Lora, ...]
    no_regions: NoRegions | None

    def memory(self, run: Run, shape: torch.Size) -> int:
        model = run.patcher.model
        values = sum(x.numel() for lora in self.loras for x in lora.file.tensors.values())
        return values and model.memory_required(shape) + values * compute_dtype(model).itemsize

    def start(self, run: Run) -> Sequence[Method]:
        own = self.own_in(run)
        if own and self.no_regions:
            run.record(self, self.no_regions)
        sharers = start_regions(run, self, self.strength, own) if own and not self.no_regions else []
        live = [(c, b.offset, prepared) for c, b, prepared in own if b.holds_for(c["cross_attn"])]
        if not live or not self.loras:
            run.record(self, *(_applied(lora, Where.NOWHERE) for lora in self.loras))
            return sharers
        additions = Additions(run.patcher.model, [(x.file, x.strength) for x in self.loras], run.noise.device)
        parts: Sequence[Part | None] = sharers[0].parts if sharers else [None] * len(live)
        prompts = [
            _Prompt(run, self.loras, *one, part, index)
            for index, (one, part) in enumerate(zip(live, parts, strict=True))
        ]
        return [*sharers, _Loras(run, self, additions, prompts)]


class _Prompt:
    """Where the LoRAs count for one prompt in one cond."""

    def __init__(
        self,
        run: Run,
        loras: Sequence[Lora],
        cond: Cond,
        offset: int,
        prepared: Prepared,
        part: Part | None,
        index: int,
    ) -> None:
        self.cond, self.offset, self.part, self.size = cond, offset, part, area_of(cond, run.noise)
        self._members, device = [lora.member for lora in loras], run.noise.device
        cast = prepared.cast
        self.words = torch.zeros(len(loras), 1 + max(max(m.words, default=0) for m in cast.members))
        for row, member in zip(self.words, self._members, strict=True):
            row[[*cast.members[member].words]] = 1
        self.words = self.words.to(device)
        self._level: float | None = None
        self._follows = part if part and part.has_prior else None
        self.where, paused = Where.REGION, paused_for(run, prepared)
        states = paused.states[index : index + 1] if paused and paused.has_prior else []
        if self._follows or all(lora.is_even for lora in loras):
            shares = torch.ones(1, len(cast.members), 1, 1)
        elif states and states[0]:
            shares = states[0].shares
        else:
            cast = cast.in_picture(self.size)
            shares, self.where = _in_picture(run, cond, offset, cast, prepared, self._members)
        self.masked = {at for at, member in enumerate(cast.members) if member.mask is not None}
        self._shares = shares.to(device)[:, self._members]

    def shares(self, level: float) -> Tensor:
        """(B, L, h, w). All calls at one noise level get the same, in whatever order they come."""
        if self._follows and level != self._level:
            state = self._follows.state or self._follows.regions.start()
            self._level, self._shares = level, state.shares[:, self._members]
        return self._shares


def _in_picture(
    run: Run, cond: Cond, offset: int, cast: Cast, prepared: Prepared, needed: Sequence[int]
) -> tuple[Tensor, Where]:
    """Shares (B, S, h, w). Masks hold, and the other subjects share out what those leave."""
    count = len(prepared.cast.members)
    free = [at for at in range(count) if cast.members[at].mask is None]
    if count == len(free) == 1:
        return torch.ones(1, 1, 1, 1), Where.EVERYWHERE
    size = area_of(cond, run.noise)
    shares = Regions(cast, size, True, torch.device("cpu")).start().shares[:, :count]
    if not {*needed} & {*free} or len(free) == 1:
        return shares, Where.REGION
    named = replace(cast, members=cast.members[:count])
    picture = noised(run, PROGRESS) if run.latent.any() else None
    figures = picture and figures_in(run.patcher, cond, offset, named, *picture, run.options)
    if figures is None:
        return shares, Where.PROMPT
    shares = resized(shares, figures.shape[2:]).repeat(len(figures), 1, 1, 1)
    nearest = torch.stack([shared_out(own[free]) for own in figures])
    shares[:, free] = shares[:, free].sum(1, keepdim=True) * nearest
    return shares, Where.PICTURE


class _Loras(Method):
    def __init__(
        self, run: Run, request: LorasRequest, additions: Additions, prompts: list[_Prompt]
    ) -> None:
        self._run, self._request, self._additions, self._prompts = run, request, additions, prompts
        ranges = torch.tensor([(lora.least, lora.most) for lora in request.loras])
        self._least, self._most = ranges.to(run.noise.device).T
        self._owners = torch.tensor([lora.member for lora in request.loras]).to(run.noise.device)
        self._negatives = [
            cond
            for name, conds in run.guider.conds.items()
            if "negative" in name
            for cond in conds or ()
        ]
        self._positives = run.conds(*(n for n in run.guider.conds if "negative" not in n))
        self._without_positions: set[str] = set()
        self._is_tiled = False

    def taps(self, call: ModelCall) -> Sequence[Tap]:
        level, count = self._run.noise_level(call), len(self._least)
        least, span = self._least[:, None], (self._most - self._least)[:, None]
        reach = None
        for prompt in self._prompts:
            if not (takers := self._takers(prompt, call, level)):
                continue
            shares = prompt.shares(level)
            if call.inputs.size != prompt.size or len(call.x[takers[0][0]]) != len(self._run.noise):
                shares, self._is_tiled = shares.mean((0, 2, 3), keepdim=True), True
            shares = torch.where(span[..., None] > 0, resized(shares, call.inputs.size), least[..., None])
            if reach is None:
                sizes = (call.inputs.size, (call.inputs.tokens,), (), ())
                reach = Reach(*(shares.new_zeros(len(call.x), count, *size) for size in sizes))
            for rows, part, is_own in takers:
                words = call.over_text(prompt.cond, prompt.words, prompt.offset) if is_own else None
                reach.image[rows] += part * shares
                reach.text[rows] += part * (least if words is None else least + span * words)
                reach.rest[rows] += part * self._least
                reach.whole[rows] += part * (shares.mean((2, 3)) if MODE["whole"] == "mean" else self._least)
        return [_Adding(self, call, reach)] if reach else []

    def _takers(self, prompt: _Prompt, call: ModelCall, level: float) -> list[tuple[slice, float, bool]]:
        """The rows that get a prompt's LoRAs, how much of them, and whether they are its own.

        A negative must differ from the positives in its words alone, so it gets their mean.
        """
        area = prompt.cond.get("area")
        active = [c for c in self._positives if c.get("area") == area and _is_active(c, level)]
        found = [(call.rows_of(prompt.cond), 1.0, True)]
        if any(cond is prompt.cond for cond in active):
            peers = (cond for cond in self._negatives if cond.get("area") == area)
            found += [(call.rows_of(cond), 1 / len(active), False) for cond in peers]
        times = sum(other.cond is prompt.cond for other in self._prompts)  # a prompt that is repeated
        return [(rows, part / times, is_own) for rows, part, is_own in found if rows]

    @contextmanager
    def added(self, call: ModelCall, reach: Reach) -> Iterator[None]:
        positions = Positions(call, reach)

        def weights(layer: str, shape: torch.Size, loras: tuple[int, ...]) -> Tensor:
            for prompt in self._prompts:
                if prompt.part and prompt.part.is_reading_apart:
                    return self._apart(prompt.part.apart)[:, list(loras)]
            return positions(layer, shape, loras)

        with self._additions.added(call.architecture.network, weights):
            yield
        self._without_positions |= positions.without

    def _apart(self, texts: list[Tensor]) -> Tensor:
        """(t, L). A subject's own encoding counts as its words."""
        each = (
            torch.where(self._owners == member, self._most, self._least).expand(text.shape[1], -1)
            for member, text in enumerate(texts)
        )
        return torch.cat([*each])

    def finish(self, samples: Tensor) -> None:
        additions, prompt = self._additions, self._prompts[0]
        for lora, layers, unused in zip(self._request.loras, additions.layers, additions.unused, strict=True):
            ran = layers & additions.ran
            if layers and not ran:
                where = Where.NOWHERE
            elif lora.is_even:
                where = Where.EVERYWHERE
            elif self._is_tiled and prompt.where is not Where.EVERYWHERE:
                where = Where.MIXED
            else:
                where = Where.MASK if lora.member in prompt.masked else prompt.where
            counts = (len(ran), len(ran & self._without_positions), len(layers - ran), unused)
            self._run.record(self._request, _applied(lora, where, *counts))


class _Adding(Tap):
    def __init__(self, method: _Loras, call: ModelCall, reach: Reach) -> None:
        self._method, self._call, self._reach = method, call, reach

    def installed(self) -> AbstractContextManager[object]:
        return self._method.added(self._call, self._reach)


def _is_active(cond: Cond, level: float) -> bool:
    return cond.get("timestep_end", level) <= level <= cond.get("timestep_start", level)


def _applied(lora: Lora, where: Where, *counts: int) -> Applied:
    return Applied(lora.file.name, lora.member + 1, lora.subject, where, *counts)
