"""R-Bind's facts, in words."""

from collections.abc import Iterator

from ...binding.guidance.layouts import MAX_COUNT
from ...binding.host.sampling.method import Fact, Overridden
from ...binding.host.text.conditioning import NO_BINDINGS, Bound
from ...binding.methods.noise import NoiseChosen
from ...binding.methods.rbind import RBindRequest
from ...binding.methods.rbind_facts import Guided, LeftOut, NotGuided, Refused, Unmovable

TITLES = {RBindRequest: "R-Bind"}
HEADLINES = (Guided, NotGuided, Refused, Unmovable)
_FIXED: dict[Fact, str] = {
    NotGuided.STRENGTH_IS_0: "Not guided: strength is 0.",
    NotGuided.NO_BINDINGS: f"Not guided. {NO_BINDINGS}",
    NotGuided.NOTHING_TO_BIND: "Not guided: there is nothing to bind.",
    NotGuided.NOTHING_TO_PART: "No updates: this preset needs two subjects with different nouns, "
    f"or a count from 2 to {MAX_COUNT}. The paper preset guides any entity.",
    NotGuided.WEIGHTS_ARE_0: "No updates: each term that applies to this prompt has a weight of 0 "
    "in R-Bind Settings.",
    NotGuided.SECOND_PASS: "Not guided: this run starts with too little noise to change the "
    "layout, at denoise 0.6 or less. To guide it, add R-Bind Settings and set its window.",
    NotGuided.OUT_OF_WINDOW: "No updates: this run has none of the picture's first steps, in "
    "which R-Bind acts.",
    NotGuided.OUT_OF_TIME_RANGE: "No updates: in the guided steps the bound conditioning does not "
    "count. Check its time range and its strength.",
    Overridden(): "Not guided by this node: a later R-Bind node has taken its place.",
}
_STEPS = {
    "gradient": "{:g} \u00d7 the gradient",
    "length": "a length of {:g}",
    "percent": "{:g}% of the noise",
}


def lines(fact: Fact) -> Iterator[str]:
    match fact:
        case Guided():
            yield from _guided(fact)
        case Refused(cause, advice):
            yield f"R-Bind's updates stopped, and the run went on without them: {cause}. {advice}"
        case Unmovable(sampler):
            yield f"No updates: the sampler {sampler} does not let R-Bind move its latent."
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
    plan, read = fact.plan, f"({fact.family}: {', '.join(fact.blocks)})"
    if fact.moves:
        updates = f"{len(fact.moves)} update{'s' * (len(fact.moves) > 1)}"
        yield f"Guided {len(set(fact.moves))} of {fact.steps} steps with {updates} {read}."
        size = "up to " * bool(plan.step.stops) + _STEPS[plan.step.rule].format(plan.step.size)
        yield f"Step: {size}, from {'R-Bind Settings' if plan.settings.step else 'the preset'}."
    else:
        yield f"No updates: the attention was read, and no image was moved {read}."
    yield from (f"{term.capitalize()}: {'; '.join(aims)}." for term, aims in fact.aims.items())
    if fact.missed:
        yield f"Not guided, because of their time range or strength: {'; '.join(fact.missed)}."
    if held := sum(not any(losses.values()) for _, losses in fact.losses):
        yield f"In {held} of {len(fact.losses)} checks nothing was left to correct."
    if fact.was_frugal:
        yield "Memory was short, so updates took a slower, smaller path."
    for image, count in enumerate(fact.skipped, 1):
        if count:
            yield (
                f"Image {image}: skipped {count} of the updates, whose gradient was not finite. "
                "Try the model in bf16 or fp32."
            )
