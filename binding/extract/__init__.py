"""From a prompt to a spec. Never imports ComfyUI."""

from pathlib import Path

from ..spec import Spec, check_length
from . import builtin, matching, treebank
from .finish import finish
from .instruction import instruction
from .prompt import looks_foreign, sentences

__all__ = ["EXTRACTORS", "extract", "from_reply", "instruction"]

EXTRACTORS = ("builtin", "stanza")


def extract(prompt: str, stanza_folder: Path | None = None) -> Spec:
    """The built-in extractor's reading, or Stanza's if it is given a folder for its models."""
    check_length(prompt)
    if looks_foreign(prompt):
        note = "The prompt does not look like English, so it was not read. Use Edit Bindings."
        return Spec(prompt, notes=(note,))
    if stanza_folder is None:
        return finish(builtin.read(prompt, sentences(prompt)))
    return finish(treebank.read(prompt, sentences(prompt), stanza_folder))


def from_reply(prompt: str, reply: str) -> Spec:
    """An LLM's reading: its `reply` to `instruction(prompt)`."""
    check_length(prompt)
    return finish(matching.read(prompt, sentences(prompt), reply))
