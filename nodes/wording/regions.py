"""The regions' facts, in words."""

from collections.abc import Iterator

from ...binding.guidance.cast import Cue
from ...binding.host.sampling.method import Fact
from ...binding.methods.regions import (
    MAX_SUBJECTS,
    NoRegions,
    RegionsRequest,
    Shared,
    TooManySubjects,
)

TITLES = {RegionsRequest: "Bind Prompt"}
_FIXED = {
    NoRegions.STRENGTH_IS_0: "No regions: strength is 0.",
    NoRegions.NO_SUBJECT: "No regions: no subject was found, so the prompt is encoded as usual.",
    NoRegions.ONE_SUBJECT: "No regions: one subject with no place needs none.",
    NoRegions.SECOND_PASS: "No regions: this run starts from a picture with the noise of denoise "
    "0.6 or less, so its layout is left as it is.",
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
    Cue.MASK: "in its mask",
}


def lines(fact: Fact) -> Iterator[str]:
    match fact:
        case Shared():
            yield from _shared(fact)
        case TooManySubjects(names):
            yield f"Only {MAX_SUBJECTS} subjects get regions. Left out: {', '.join(names)}."
        case NoRegions():
            yield _FIXED[fact]


def _shared(fact: Shared) -> Iterator[str]:
    yield f"Regions acted in {fact.steps} of {fact.of_steps} steps."
    if fact.kept_picture:
        yield "The run started from a picture, so no places were imposed on it."
    for number, subject in enumerate(fact.subjects, 1):
        how = _CUES[subject.cue] if subject.has_region else "no clear region"
        followed = subject.by_attention and subject.has_region and subject.cue != Cue.NONE
        yield f"{number}. {subject.name}: {how}{', then following the model' * followed}"
