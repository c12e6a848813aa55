"""StructureDiffusion: each noun phrase is encoded apart, and blended into cross-attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import Tensor

from ..errors import BindingError
from ..guidance.structure import Structure, conjunction_structure, is_conjunction, values_structure
from ..host.attention.attending import Attention, Blend
from ..host.attention.calls import ModelCall
from ..host.attention.taps import Tap
from ..host.models import architecture_of, contexts
from ..host.models.architecture import Site
from ..host.models.families import family_of
from ..host.sampling.joining import carried, conditioning_with, model_with
from ..host.sampling.method import Listener, Method, Request
from ..host.sampling.run import Run
from ..host.text.conditioning import KEY, NO_BINDINGS, Bindings, live_bindings
from ..host.text.phrases import Alone, encode_phrases
from ..host.types import Clip, Cond, Conditioning, Patcher

MAX_PHRASES = 64


@dataclass(frozen=True)
class Phrases:
    """What the node has prepared for one prompt."""

    mode: str
    used: list[str]
    count: int


@dataclass(frozen=True, eq=False)
class PreparedPhrases:
    alone: Alone
    mode: str
    strength: float

    def structure(self, run: Run, cond: Cond, bindings: Bindings) -> Structure:
        texts = [(bindings.encoded[:1], cond), *self.alone.texts]
        full, *alone = contexts(run.patcher, run.architecture, texts)
        changes, written = self.alone.changes(full, alone)
        if self.mode == "conjunction":
            return conjunction_structure(changes, written, self.strength)
        return values_structure(changes, self.strength)


class Structured(Enum):
    APPLIED = auto()
    NOT_WIRED = auto()  # the run has the node's model, but not its conditioning
    BOUND_AGAIN = auto()
    NEVER_CALLED = auto()


@dataclass(frozen=True, eq=False)
class StructureRequest(Request):
    order = 10

    def start(self, run: Run) -> Sequence[Method]:
        conds = [cond for cond in run.conds() if self in carried(cond)]
        parts = []
        for cond in conds:
            own = tuple(bindings for bindings in cond.get(KEY, ()) if bindings.prepared_by(self))
            live = live_bindings(cond["cross_attn"], own)
            parts += [(cond, bindings) for bindings in live]
        if not parts:
            is_kept = any(b.prepared_by(self) for cond in conds for b in cond.get(KEY, ()))
            lost = conds and not is_kept
            run.record(self, Structured.BOUND_AGAIN if lost else Structured.NOT_WIRED)
            return ()
        _check(run.patcher)
        found = [(c, b.offset, b.prepared_by(self).structure(run, c, b)) for c, b in parts]
        return [_StructureDiffusion(run, self, found)]


@dataclass
class _StructureDiffusion(Method):
    run: Run
    request: Request
    parts: list[tuple[Cond, int, Structure]]  # with the token at which each starts
    has_acted: bool = False

    def taps(self, call: ModelCall) -> Sequence[Tap]:
        found: list[Tap] = []
        for cond, offset, structure in self.parts:
            if (rows := call.rows_of(cond)) is None:
                continue
            sequences = torch.cat([structure.values[None], structure.keys]).to(call.x.device)
            if (changes := call.over_text(cond, sequences.mT, offset)) is not None:
                is_own = call.x.new_zeros(len(call.x), 1, 1)
                is_own[rows] = 1
                found.append(_Sequences(call, changes.mT, is_own, structure.weight))
        self.has_acted |= bool(found)
        return found

    def finish(self, samples: Tensor) -> None:
        fact = Structured.APPLIED if self.has_acted else Structured.NEVER_CALLED
        self.run.record(self.request, fact)


class _Sequences(Tap):
    def __init__(self, call: ModelCall, changes: Tensor, is_own: Tensor, weight: float) -> None:
        """`changes` (1 + k, T, C) are those to the values and to each further sequence of keys."""
        self._values, self._keys, self._weight = changes[0] * is_own, changes[1:], weight * is_own
        self._text = call.c["c_crossattn"]
        if call.architecture.patches_values:
            self.values = self._values
        is_done = self.values is not None and not len(self._keys)
        self.changes = set(() if is_done else call.architecture.sites)

    def change(self, attention: Attention) -> Attention:
        """Eq. 6: the mean of the outputs for the full prompt's keys and each phrase's."""
        if self.values is None:  # a transformer, whose keys pass through a norm
            attention = replace(
                attention, v=attention.v + attention.projected(self._values, "to_v")
            )
            keys = [attention.projected(self._text + change, "to_k") for change in self._keys]
        else:
            keys = [*attention.k + attention.projected(self._keys, "to_k")[:, None]]
        blends = (Blend(k, attention.v, self._weight) for k in keys)
        return replace(attention, blends=(*attention.blends, *blends))

    def misfit(self, site: Site, expected: str, found: str) -> None:
        raise BindingError(
            "StructureDiffusion cannot follow a patch that changes the prompt's length or batch. "
            f"{'Remove' if self.values is None else 'Set mode to values, or remove'} that patch."
        )


def with_structure(
    model: Patcher,
    clip: Clip,
    conditioning: Conditioning,
    mode: str,
    strength: float,
    listener: Listener | None = None,
) -> tuple[Patcher, Conditioning, list[Phrases]]:
    """The conditioning brings the method. The model only tells the node if it comes alone."""
    _check(model)
    if not any(KEY in extra for _, extra in conditioning):
        raise BindingError(NO_BINDINGS)
    request, out, prepared = StructureRequest(listener=listener), [], []
    for tensor, extra in conditioning:
        marked = []
        for bindings in live_bindings(tensor, extra.get(KEY, ())):
            spec, structure = bindings.spec, None
            if strength and (phrases := sorted(spec.phrases)[:MAX_PHRASES]):
                used = (
                    mode if mode != "auto" else "conjunction" if is_conjunction(spec) else "values"
                )
                structure = PreparedPhrases(
                    encode_phrases(clip, bindings, extra, phrases), used, strength
                )
                prepared.append(Phrases(used, [*map(spec.text, phrases)], len(spec.phrases)))
            marked.append(bindings.carrying(request, structure))
        out.append([tensor, extra | {KEY: tuple(marked)} if marked else extra])
    if not prepared:
        return model, out, []
    return model_with(model, request), conditioning_with(out, request), prepared


def _check(model: Patcher) -> None:
    if not (architecture := architecture_of(model)).takes_other_text:
        why = "rewrites its text at every step" if architecture.is_cross else "has joint attention"
        raise BindingError(
            f"StructureDiffusion needs plain cross-attention, and {family_of(model).name} {why}. "
            "Remove this node, and use Bind Prompt or R-Bind KSampler, which work on this model."
        )
