"""From a prompt to a spec. Never imports ComfyUI."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..spec import Spec, check_length
from . import blocks, builtin, matching, subjects, treebank
from .finish import finish
from .instruction import instruction
from .language import language_of
from .pasted import Pasted
from .prompt import sentences
from .sides import with_sides

__all__ = ["EXTRACTORS", "extract", "from_reply", "instruction"]

EXTRACTORS = ("builtin", "stanza")


def extract(prompt: str, stanza_folder: Path | None = None) -> Spec:
    """The built-in extractor's reading, or Stanza's if it is given a folder for its models."""
    return _read(prompt, partial(_by_stanza, stanza_folder) if stanza_folder else _by_builtin)


def from_reply(prompt: str, reply: str) -> Spec:
    """An LLM's reading: its `reply` to `instruction(prompt)`."""
    return _read(prompt, lambda text: finish(matching.read(text, sentences(text), reply)))


def _read(prompt: str, reader: Callable[[str], Spec]) -> Spec:
    check_length(prompt)
    pasted = Pasted(prompt)
    return pasted.restore(blocks.with_advice(with_sides(reader(pasted.text))))


def _by_builtin(text: str) -> Spec:
    if language_of(text) == "other":
        return blocks.read(text, "English or Chinese")
    return finish(_with_found_subjects(builtin.read(text, sentences(text))))


def _by_stanza(folder: Path, text: str) -> Spec:
    if language_of(text) != "english":
        return blocks.read(text, "English")
    return finish(_with_found_subjects(treebank.read(text, sentences(text), folder)))


def _with_found_subjects(spec: Spec) -> Spec:
    found, notes = subjects.read(spec.prompt, spec.entities)
    # Quoted text and artists' names are not among the tokens, and are no subjects beside others.
    ends = {token.span.end for tokens in sentences(spec.prompt) for token in tokens if token.span}
    found = [subject for subject in found if subject.noun.end in ends] or found
    return replace(spec, subjects=tuple(found), notes=tuple(notes))
