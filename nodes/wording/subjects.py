"""The facts of Subject Options and Subject Masks, in words."""

from collections.abc import Iterator

from ...binding.host.sampling.method import Fact
from ...binding.methods.lora import Applied, LorasRequest
from ...binding.methods.masks import Found
from ...binding.methods.subjects import EvenMask
from ...binding.methods.whereabouts import Where

TITLES = {LorasRequest: "Bind Prompt"}
_WHERE = {
    Where.EVERYWHERE: "acted in the whole picture",
    Where.REGION: "acted in its region",
    Where.MASK: "acted in its mask",
    Where.PICTURE: "acted where the subject was found in the picture",
    Where.PROMPT: "acted where the prompt puts the subject, since no picture could be read",
    Where.MIXED: "acted thinly in the whole picture, since another node cuts it into tiles",
    Where.NOWHERE: "did not act on the model",
}


def lines(fact: Fact) -> Iterator[str]:
    match fact:
        case Applied():
            yield " ".join(_applied(fact))
        case EvenMask(name, 0):
            yield f"The mask of {name} is empty, so it sets no region and turns the LoRA off."
        case EvenMask(name, _):
            yield f"The mask of {name} covers the whole picture, so it sets no region."
        case Found():
            yield _found(fact)


def _applied(fact: Applied) -> Iterator[str]:
    lora, is_for_model = fact.lora, fact.layers or fact.where is Where.NOWHERE
    how = _WHERE[fact.where] if is_for_model else "changes only the text encoder"
    yield f"{lora.file.name}, for {lora.member + 1}. {lora.subject}, {how}."
    if fact.waited and is_for_model:
        steps = "1 step" if fact.waited == 1 else f"{fact.waited} steps"
        yield f"It waited for {steps}, while the figures found their places."
    if fact.without_positions and fact.where is not Where.EVERYWHERE:
        count = f"{fact.without_positions} of its {fact.layers} layers"
        yield f"{count} cannot be kept to a region, and were left out."
    if fact.not_run:
        yield (
            f"The model did not run {fact.not_run} of its layers. A node that compiles or "
            "replaces the model's blocks can cause that."
        )
    if fact.unused:
        yield f"Tensors of the file that match nothing here: {fact.unused}."


def _found(fact: Found) -> str:
    shares = fact.masks.mean((1, 2)).tolist()
    text = ", ".join(f"{share:.0%} of the picture" if share else "not found" for share in shares)
    guess = ", told by its place alone, since another subject has all its words"
    return f"{fact.number}. {fact.name}: {text}{guess * (not fact.by_words)}"
