"""R-Bind's facts, in words."""

from collections.abc import Iterator

from ...binding.host.sampling.method import Fact, Overridden
from ...binding.host.text.conditioning import NO_BINDINGS, Bound
from ...binding.methods.noise import NoiseChosen
from ...binding.methods.rbind import Guided, LeftOut, NotGuided, RBindRequest

TITLES = {RBindRequest: "R-Bind"}
HEADLINES = (Guided, NotGuided)
_FIXED: dict[Fact, str] = {
    NotGuided.STRENGTH_IS_0: "Not guided: strength is 0.",
    NotGuided.NO_BINDINGS: f"Not guided. {NO_BINDINGS}",
    NotGuided.NOTHING_TO_BIND: "Not guided: there is nothing to bind.",
    NotGuided.TOO_LITTLE_NOISE: "Not guided: this run starts with too little noise to change the "
    "layout. The paper preset, or a window in R-Bind Settings, guides it all the same.",
    NotGuided.OUT_OF_TIME_RANGE: "Not guided: the time range of the bound conditioning lies "
    "outside the window.",
    Overridden(): "Not guided by this node: a later R-Bind node has taken its place.",
}


def lines(fact: Fact) -> Iterator[str]:
    match fact:
        case Guided():
            yield from _guided(fact)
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
        case NotGuided() | Overridden():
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
