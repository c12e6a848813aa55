"""The facts of a run, in words."""

from collections.abc import Iterable, Iterator

from ..binding.guidance.cast import Cue
from ..binding.host.sampling.method import Fact, Overridden, Report, Request
from ..binding.host.text.conditioning import NO_BINDINGS, Bound
from ..binding.methods.inspection import NotShown
from ..binding.methods.noise import NoiseChosen
from ..binding.methods.rbind import Guided, LeftOut, NotGuided, RBindRequest
from ..binding.methods.regions import (
    MAX_SUBJECTS,
    NoRegions,
    RegionsRequest,
    Shared,
    TooManySubjects,
)
from ..binding.methods.structure import Phrases, Structured, StructureRequest
from ..binding.spec import Spec

_TITLES = {
    RegionsRequest: "Bind Prompt",
    RBindRequest: "R-Bind",
    StructureRequest: "StructureDiffusion",
}
_FIXED: dict[Fact, str] = {
    NotGuided.STRENGTH_IS_0: "Not guided: strength is 0.",
    NotGuided.NO_BINDINGS: f"Not guided. {NO_BINDINGS}",
    NotGuided.NOTHING_TO_BIND: "Not guided: there is nothing to bind.",
    NotGuided.TOO_LITTLE_NOISE: "Not guided: this run starts with too little noise to change the "
    "layout. The paper preset, or a window in R-Bind Settings, guides it all the same.",
    NotGuided.OUT_OF_TIME_RANGE: "Not guided: the time range of the bound conditioning lies "
    "outside the window.",
    Structured.APPLIED: "Applied: the phrases were used in sampling.",
    Structured.NOT_WIRED: "Not applied: the sampler did not get this node's conditioning. Connect "
    "it to the sampler's positive.",
    Structured.BOUND_AGAIN: "Not applied: a later node has bound the prompt again, which drops the "
    "phrases. Put StructureDiffusion after Encode Bindings, and use only one.",
    Structured.NEVER_CALLED: "Not applied: the sampler never used this conditioning. Check its "
    "time range; at cfg 1 a negative is not used.",
    Overridden(): "Not guided by this node: a later R-Bind node has taken its place.",
    NoRegions.STRENGTH_IS_0: "No regions: strength is 0.",
    NoRegions.NO_SUBJECT: "No regions: no subject was found, so the prompt is encoded as usual.",
    NoRegions.ONE_SUBJECT: "No regions: one subject with no place needs none.",
    NoRegions.SECOND_PASS: "No regions: this run starts from a picture with the noise of denoise "
    "0.6 or less, so it is left as it is.",
    NoRegions.TOO_LATE: "No regions: this run starts after the layout and colours are settled.",
    NoRegions.NOT_POSITIVE: "No regions: the sampler got this prompt only as its negative.",
    NoRegions.BOUND_AGAIN: "No regions: a later node has bound the prompt again. Connect Bind "
    "Prompt to the sampler without it.",
    NoRegions.CHANGED: "No regions: a later node, such as ConditioningAverage or "
    "ConditioningZeroOut, has changed the encoded prompt.",
    NoRegions.NEVER_CALLED: "No regions: the model did not attend to this prompt in the first part "
    "of the run. Check the conditioning's time range.",
    NoRegions.OTHER_TOKENS: "No regions: another node tiles the picture or changes the model's "
    "tokens, or the latent has several frames. Remove that node to get regions.",
    NoRegions.NOT_TOLD_APART: "No regions: the model's attention did not tell the subjects apart, "
    "and no layout may be imposed on a picture or on subjects that touch.",
}
_CUES = {
    Cue.NONE: "where the model drew it",
    Cue.ORDER: "in the order of mention",
    Cue.RELATION: "by its relation",
    Cue.PLACE: "at its place",
    Cue.BOX: "in its box",
}
_HEADLINES = (Guided, NotGuided)


def reading_text(spec: Spec) -> str:
    """Each subject's words, and the reader's notes."""
    lines = []
    for number, subject in enumerate(spec.subjects, 1):
        where = "box" if subject.box else subject.place
        words = " \u2026 ".join(" ".join(spec.text(span).split()) for span in sorted(subject.words))
        lines.append(
            f"{number}. {spec.text(subject.noun)}{f' ({where})' if where else ''}: {words}"
        )
    return "\n".join([*spec.notes, *lines])


def report_text(report: Report, first: Request | None = None) -> str:
    """What the `first` request did, then what the others did under their names."""
    parts = [] if first is None else [facts_text(report.facts[first])]
    for request, facts in report.facts.items():
        if request is not first and (first is None or Overridden() not in facts):
            parts.append(f"{_TITLES[type(request)]}: {facts_text(facts)}")
    return "\n\n".join(parts)


def facts_text(facts: Iterable[Fact]) -> str:
    ordered = sorted(facts, key=lambda fact: not isinstance(fact, _HEADLINES))
    return "\n".join(line for fact in ordered for line in _lines(fact))


def _lines(fact: Fact) -> Iterator[str]:
    match fact:
        case Guided():
            yield from _guided(fact)
        case Shared():
            yield from _shared(fact)
        case TooManySubjects(names):
            yield f"Only {MAX_SUBJECTS} subjects get regions. Left out: {', '.join(names)}."
        case NoiseChosen(numbers, count):
            listed = ", ".join(str(number + 1) for number in numbers)
            yield f"Start noise: {listed} of {count} (1 is the seed's own)."
        case LeftOut(limit, entities):
            yield (
                f"Left out, to keep to the {limit} most useful entities: {', '.join(entities)}. "
                "Remove others in Edit Bindings to make room; the paper preset binds them all."
            )
        case Bound():
            yield from fact.notes
            if fact.has_zeroed_part:
                yield "Skipped the bindings of a conditioning that was zeroed out."
            if fact.has_plain_part:
                yield (
                    "Part of the positive conditioning has no bindings and is not guided. To guide "
                    "it, pass the conditioning through Encode Bindings with that part's text."
                )
        case Phrases(mode, used, count):
            yield f"Mode: {mode}."
            yield from (f"[{phrase}]" for phrase in used)
            if count > len(used):
                yield f"Only the first {len(used)} of {count} phrases are used."
        case NotShown(entities):
            yield f"Not shown: {', '.join(entities)}."
        case _:
            yield _FIXED[fact]


def _guided(fact: Guided) -> Iterator[str]:
    steps = len({step for step, _ in fact.losses})
    yield (
        f"Guided {steps} of {fact.steps} steps with {len(fact.losses)} updates "
        f"({fact.family}: {', '.join(fact.blocks)})."
    )
    yield from (line for targets in fact.targets for line in targets.describe())
    if fact.idle:
        yield f"In {fact.idle} of those steps nothing was left to correct."
    if fact.was_frugal:
        yield "Memory was short, so updates took a slower, smaller path."
    for image, count in enumerate(fact.skipped, 1):
        if count:
            yield (
                f"Image {image}: skipped {count} of the updates, whose gradient was not finite. "
                "Try the model in bf16 or fp32."
            )


def _shared(fact: Shared) -> Iterator[str]:
    yield f"Regions acted in {fact.steps} of {fact.of_steps} steps."
    if fact.kept_picture:
        yield "The run started from a picture, so no places were imposed on it."
    for number, subject in enumerate(fact.subjects, 1):
        how = _CUES[subject.cue] if subject.has_region else "no clear region"
        followed = subject.by_attention and subject.has_region and subject.cue != Cue.NONE
        yield f"{number}. {subject.name}: {how}{', then following the model' * followed}"
