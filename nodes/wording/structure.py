"""StructureDiffusion's facts, in words."""

from collections.abc import Iterator

from ...binding.host.sampling.method import Fact
from ...binding.methods.structure import Phrases, Structured, StructureRequest

TITLES = {StructureRequest: "StructureDiffusion"}
_FIXED = {
    Structured.APPLIED: "Applied: the phrases were used in sampling.",
    Structured.NOT_WIRED: "Not applied: the sampler did not get this node's conditioning. Connect "
    "it to the sampler's positive.",
    Structured.BOUND_AGAIN: "Not applied: a later node has bound the prompt again, which drops the "
    "phrases. Put StructureDiffusion after Bind Prompt or Encode Bindings, and use only one.",
    Structured.NEVER_CALLED: "Not applied: the sampler never used this conditioning. Check its "
    "time range; at cfg 1 a negative is not used.",
}


def lines(fact: Fact) -> Iterator[str]:
    match fact:
        case Phrases(mode, used, count):
            yield f"Mode: {mode}."
            yield from (f"[{phrase}]" for phrase in used)
            if count > len(used):
                yield f"Only the first {len(used)} of {count} phrases are used."
        case Structured():
            yield _FIXED[fact]
