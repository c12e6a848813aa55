"""A prompt's bindings, their text form and edits. Imports neither torch nor ComfyUI."""

from .edits import apply_edits
from .model import MAX_ENTITIES, MAX_PROMPT, Span, Spec, Subject, check_length
from .text import to_text
from .words import find_words

__all__ = [
    "MAX_ENTITIES",
    "MAX_PROMPT",
    "Span",
    "Spec",
    "Subject",
    "apply_edits",
    "check_length",
    "find_words",
    "to_text",
]
