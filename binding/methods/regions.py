"""Regions: each subject's words count in its own part of the picture, in the sampler's own pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..guidance.cast import Cast
from ..host.sampling.joining import carried, conditioning_with
from ..host.sampling.method import Listener, Method, Request
from ..host.sampling.run import Run
from ..host.text.conditioning import KEY, Bindings, encode
from ..host.text.looks import locate_looks
from ..host.text.subjects import encode_apart, is_parted_by_break, locate_cast
from ..host.text.tokens import Encoded
from ..host.types import Clip, Cond, Conditioning
from ..spec import Spec
from .sharing import NoRegions, Own, Prepared, Shared, start_regions

__all__ = ["NoRegions", "Prepared", "RegionsRequest", "Shared", "bind", "offer", "offered_regions"]

MAX_SUBJECTS = 8


@dataclass(frozen=True)
class TooManySubjects:
    left_out: list[str]


@dataclass(frozen=True, eq=False)
class RegionsRequest(Request):
    order = 20
    strength: float

    def start(self, run: Run) -> Sequence[Method]:
        own = self.own_in(run)
        return start_regions(run, self, self.strength, own) if own else ()

    def own_in(self, run: Run) -> Own:
        """The prompts that this request governs. If there is none, it records why."""
        lists = [name for name in run.guider.conds if "negative" not in name]
        conds = [cond for cond in run.conds(*lists) if self in carried(cond)]
        if not (own := _prepared_by(self, conds)):
            run.record(self, NoRegions.BOUND_AGAIN if conds else NoRegions.NOT_POSITIVE)
        return own


_ON_OFFER = RegionsRequest(1.0)  # no conditioning brings it: another method may take it up
_UNUSED = Request()  # holds the cast of a prompt without regions, for Subject Masks


def offered_regions(run: Run, request: Request, strength: float) -> Sequence[Method]:
    """Regions in another method's name, for the prompts that Bind Prompt does not govern."""
    own = _prepared_by(_ON_OFFER, run.conds("positive"))
    return start_regions(run, request, strength, own) if own else ()


def _prepared_by(request: Request, conds: list[Cond]) -> Own:
    return [(c, b, p) for c in conds for b in c.get(KEY, ()) if (p := b.prepared_by(request))]


def bind(
    clip: Clip,
    spec: Spec,
    strength: float,
    annotate: Conditioning | None = None,
    listener: Listener | None = None,
) -> tuple[Conditioning, list[object]]:
    """The encoded prompt, which brings regions to any sampler if there is anything to do."""
    if why := NoRegions.STRENGTH_IS_0 if strength == 0 else needless(spec):
        return encode(clip, spec, annotate, prepare=_only_cast), [why]
    request = RegionsRequest(strength, listener=listener)
    is_chunked = annotate is None and is_parted_by_break(spec)
    encoded = encode(clip, spec, annotate, is_chunked, partial(_prepare, clip, request))
    return conditioning_with(encoded, request), left_out(spec)


def offer(clip: Clip, spec: Spec, annotate: Conditioning | None = None) -> Conditioning:
    """The encoded prompt, which samples as usual until a method asks for its regions."""
    if needless(spec):
        return encode(clip, spec, annotate, prepare=_only_cast)
    return encode(clip, spec, annotate, prepare=partial(_prepare, clip, _ON_OFFER))


def needless(spec: Spec) -> NoRegions | None:
    if not spec.subjects:
        return NoRegions.NO_SUBJECT
    first, *others = spec.subjects
    return None if others or first.place or first.box else NoRegions.ONE_SUBJECT


def left_out(spec: Spec) -> list[object]:
    rest = [spec.text(subject.noun) for subject in spec.subjects[MAX_SUBJECTS:]]
    return [TooManySubjects(rest)] if rest else []


def cast_of(spec: Spec, encoders: list[Encoded]) -> Cast:
    subjects = spec.subjects[:MAX_SUBJECTS]
    looks = locate_looks(encoders, spec, subjects)
    return replace(locate_cast(encoders, spec, subjects), looks=looks)


def _prepare(clip: Clip, request: Request, bindings: Bindings, encoders: list[Encoded]) -> Bindings:
    apart = encode_apart(clip, bindings.spec, bindings.spec.subjects[:MAX_SUBJECTS])
    return bindings.carrying(request, Prepared(cast_of(bindings.spec, encoders), apart))


def _only_cast(bindings: Bindings, encoders: list[Encoded]) -> Bindings:
    return bindings.carrying(_UNUSED, Prepared(cast_of(bindings.spec, encoders), []))
