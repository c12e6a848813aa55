"""Each subject's LoRAs count in its own region and on its own words, in the sampler's own pass.

Shapes: B batch, L LoRAs, M subjects whose LoRAs have a region, h x w positions, T text tokens.
docs/characters.md explains the rules.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..guidance.cast import marks_of
from ..guidance.regions import WINDOW, resized
from ..host.attention.calls import ModelCall
from ..host.attention.taps import Tap
from ..host.lora.files import LoraFile
from ..host.lora.layers import Additions
from ..host.lora.positions import Reach
from ..host.lora.taps import Adding, Rereading, Shielding
from ..host.models import contexts
from ..host.models.architecture import compute_dtype
from ..host.sampling.method import Method
from ..host.sampling.run import Run
from ..host.types import Cond
from .regions import RegionsRequest
from .sharing import NoRegions, Prepared, start_regions
from .whereabouts import Where, Whereabouts

# Of the way from noise to picture. A LoRA has learnt its character alone, and in the steps that
# lay out the figures it would drop the others.
_LAYOUT = 0.25


@dataclass(frozen=True, eq=False)
class Lora:
    member: int
    subject: str
    file: LoraFile  # less its part for the text encoder
    strength: float
    least: float  # that it counts anywhere in the picture, and so for whatever is nobody's
    most: float  # and so for its subject's words

    @property
    def is_even(self) -> bool:
        return self.least == self.most


@dataclass(frozen=True)
class Applied:
    lora: Lora
    where: Where
    waited: int = 0  # steps
    layers: int = 0
    without_positions: int = 0  # of those
    not_run: int = 0  # further layers, which the model did not call
    unused: int = 0  # tensors of the file


@dataclass(frozen=True, eq=False)
class LorasRequest(RegionsRequest):
    loras: tuple[Lora, ...]
    no_regions: NoRegions | None

    @property
    def changes_layers(self) -> bool:
        return any(lora.file.tensors for lora in self.loras)

    def memory(self, run: Run, shape: torch.Size) -> int:
        model = run.patcher.model
        values = sum(x.numel() for lora in self.loras for x in lora.file.tensors.values())
        return values and model.memory_required(shape) + values * compute_dtype(model).itemsize

    def start(self, run: Run) -> Sequence[Method]:
        own, sharers = self.own_in(run), []
        if own and self.no_regions:
            run.record(self, self.no_regions)
        elif own:
            sharers = start_regions(run, self, self.strength, own)
        live = [(c, b.offset, prepared) for c, b, prepared in own if b.holds_for(c["cross_attn"])]
        if not live or not self.loras:
            run.record(self, *(Applied(lora, Where.NOWHERE) for lora in self.loras))
            return sharers
        needed = {lora.member for lora in self.loras if not lora.is_even}
        prompts = [
            Whereabouts(run, *one, sharers[0].parts[at] if sharers else None, at, needed)
            for at, one in enumerate(live)
        ]
        return [*sharers, _Loras(run, self, prompts, live[0][2])]


class _Taker(NamedTuple):
    """Rows of a model call that get one prompt's LoRAs."""

    prompt: Whereabouts
    rows: slice
    part: float  # of the LoRAs
    is_own: bool  # or else they are a negative's


class _Loras(Method):
    def __init__(
        self, run: Run, request: LorasRequest, prompts: list[Whereabouts], prepared: Prepared
    ) -> None:
        self._run, self._request, self._prompts = run, request, prompts
        loras, members, device = request.loras, prepared.cast.members, run.device
        self._additions = Additions(
            run.patcher.model, [(x.file, x.strength) for x in loras], device
        )
        self._owners = [lora.member for lora in loras]
        regional = {lora.member: at for at, lora in enumerate(loras) if not lora.is_even}
        self._leading = [*regional.values()]  # one LoRA of each of these subjects
        self._least, self._most = torch.tensor([(x.least, x.most) for x in loras], device=device).T
        is_own = torch.arange(len(members))[:, None] == torch.tensor(self._owners)
        by_subject = self._most.where(is_own.to(device), self._least)
        self._by_region = by_subject[[*regional]]  # (M, L)
        self._apart = {
            part: torch.cat(
                [by_subject[at].expand(text.shape[1], -1) for at, text in enumerate(part.apart)]
            )
            for prompt in prompts
            if (part := prompt.part) and part.apart
        }
        self._words = marks_of([members[owner].words for owner in self._owners]).to(device)
        # How the text encoder's parts of a region's LoRAs change the whole text: (M, C, t).
        texts = contexts(run.patcher, run.architecture, prepared.variants if regional else ())
        self._changes = torch.cat([texts[1 + m] - texts[0] for m in regional]).mT if texts else None
        self._end = run.sampling.percent_to_sigma(WINDOW)
        self._rival = request.strength * run.family.regions_for(run.architecture).gains.rival
        lists = run.guider.conds
        self._negatives = [c for name in lists if "negative" in name for c in lists[name] or ()]
        self._positives = run.conds(*(name for name in lists if "negative" not in name))
        self._is_tiled = False
        sigmas, laid_out = run.sigmas.tolist(), 0.99 * run.sampling.percent_to_sigma(_LAYOUT)
        waits = bool(regional and prompts[0].follows and len(members) > 1)
        self._waited = waits * sum(end >= laid_out for end in sigmas[1:])
        self._start = 1.0001 * sigmas[self._waited] if self._waited else math.inf
        self._waits_wholly = not any(lora.least for lora in loras)

    def taps(self, call: ModelCall) -> Sequence[Tap]:
        level, size = self._run.noise_level(call), call.inputs.size
        is_on, takers = level <= self._start, [*self._takers(call, level)]
        if not takers or (self._waits_wholly and not is_on):
            return ()
        least, span = self._least[:, None], is_on * (self._most - self._least)[:, None]
        sizes = (size, (call.inputs.tokens,), ())
        reach = Reach(*(least.new_zeros(len(call.x), len(least), *each) for each in sizes))
        shields = []
        for prompt, rows, part, is_own in takers:
            shares = prompt.shares(level)[:, self._owners]
            is_whole = size == prompt.size and len(call.x[rows]) == len(self._run.noise)
            if not is_whole:
                shares, self._is_tiled = shares.mean((0, 2, 3), keepdim=True), True
            shares = resized(shares, size).where(span[..., None] > 0, least[..., None])
            words = call.over_text(prompt.cond, self._words, prompt.offset) if is_own else None
            # A negative has no subject's words, so its text takes the mean over the picture.
            text = shares.mean((2, 3))[..., None] if words is None else least + span * words
            for total, weights in zip(reach, (shares, text, self._least), strict=True):
                total[rows] += part * weights
            is_biased = prompt.follows and level > self._end  # by the regions
            if words is not None and self._leading and self._rival and not is_biased and is_whole:
                gains = torch.zeros_like(reach.image)
                gains[rows] = self._rival * (2 * shares - 1).clamp_max(0)
                shields.append(Shielding(call, gains[:, self._leading], words[self._leading]))
        adding = Adding(call, self._additions, reach, partial(self._other_text, is_on))
        if not is_on:
            return [adding]
        if call.architecture.takes_other_text and self._leading:
            return [adding, self._rereading(call, adding, reach, takers)]
        return [adding, *shields]

    def _rereading(
        self, call: ModelCall, adding: Adding, reach: Reach, takers: list[_Taker]
    ) -> Tap:
        texts = call.c["c_crossattn"].repeat(1 + len(self._leading), 1, 1, 1)
        for prompt, rows, _, is_own in takers:
            if self._changes is None or not is_own:
                continue
            changes = call.over_text(prompt.cond, self._changes, prompt.offset)
            texts[1:, rows] += 0 if changes is None else changes.mT[:, None].to(texts)
        weights = reach.text.mT.repeat(len(texts), 1, 1, 1)
        weights[1:] = self._by_region[:, None, None]
        inside = (reach.image.movedim(1, -1) - reach.rest[:, None, None]) / (
            self._most - self._least
        )
        return Rereading(call, adding, texts, weights, inside.movedim(-1, 1)[:, self._leading])

    def _other_text(self, is_on: bool) -> Tensor | None:
        """A subject's own encoding counts as its words."""
        own = next((w for part, w in self._apart.items() if part.is_reading_apart), None)
        return own if is_on or own is None else self._least

    def _takers(self, call: ModelCall, level: float) -> Iterator[_Taker]:
        """A negative must differ from the positives in its words alone, so it gets their mean."""
        for prompt in self._prompts:
            area = prompt.cond.get("area")
            active = [c for c in self._positives if c.get("area") == area and _is_active(c, level)]
            part = 1 / sum(other.cond is prompt.cond for other in self._prompts)
            if rows := call.rows_of(prompt.cond):
                yield _Taker(prompt, rows, part, True)
            for cond in self._negatives if any(c is prompt.cond for c in active) else ():
                if cond.get("area") == area and (rows := call.rows_of(cond)):
                    yield _Taker(prompt, rows, part / len(active), False)

    def finish(self, samples: Tensor) -> None:
        additions = self._additions
        for at, lora in enumerate(self._request.loras):
            layers, where = additions.layers[at], self._prompts[0].where(lora.member)
            ran, waited = layers & additions.ran, 0 if lora.is_even else self._waited
            if layers and not ran:
                where = Where.NOWHERE
            elif lora.is_even:
                where = Where.EVERYWHERE
            elif self._is_tiled and where is not Where.EVERYWHERE:
                where = Where.MIXED
            not_run = len(additions.missed(at)) if waited < len(self._run.sigmas) - 1 else 0
            counts = len(ran), len(ran & additions.without_positions), not_run, additions.unused[at]
            self._run.record(self._request, Applied(lora, where, waited, *counts))


def _is_active(cond: Cond, level: float) -> bool:
    return cond.get("timestep_end", level) <= level <= cond.get("timestep_start", level)
