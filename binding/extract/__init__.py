"""From a prompt to a spec. Never imports ComfyUI."""

from ..spec import Spec, check_length
from . import builtin
from .finish import finish
from .prompt import looks_foreign, sentences

EXTRACTORS = ("builtin",)


def extract(prompt: str, extractor: str = "builtin") -> Spec:
    check_length(prompt)
    if looks_foreign(prompt):
        note = "The prompt does not look like English, so it was not read. Use Edit Bindings."
        return Spec(prompt, notes=(note,))
    return finish(builtin.read(prompt, sentences(prompt)))
