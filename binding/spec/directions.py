"""Which relations say where in the picture their subject lies."""

import re

from .model import Direction, Relation, Spec
from .words import word_keys

_RESTS = (
    r"(?:sit|sat|seated|stand|stood|ly|lie|lay|rest|perch|sleep|plac|put|set|park|stack|balanc"
    r"|rid|walk|run|kneel|land|danc|float|curl)\w*(?: up| down)?"
)
_RULES: dict[Direction, str] = {
    (0, -1): r"(?:.* )?left(?: side| hand side)? (?:of|from)",
    (0, 1): r"(?:.* )?right(?: side| hand side)? (?:of|from)",
    (-1, 0): r"(?:.* )?(?:above|atop|(?:on|at|over) (?:the )?top of)"
    r"|(?:fl[iyo]|hover|hang|soar|jump|leap|ris)\w* (?:high )?over",
    (1, 0): r"(?:.* )?(?:below|under|underneath|beneath|(?:on|at) (?:the )?bottom of)",
}
# "on" and "over" mean "above" only where one thing rests on another.
_ON = re.compile(rf"(?:{_RESTS} )?(?:on|upon)|over")
_NOT_RESTED_ON = frozenset(
    """wall ceiling background backdrop sky screen tv page paper canvas poster sign door window
    face cheek forehead chest arm wrist finger neck skin body shirt dress jacket fire horizon
    building tree vine side""".split()
)
_NEVER_RESTING = frozenset(
    """logo text writing word letter number pattern stripe spot dot print design tattoo shadow
    light reflection stain graffiti label sticker window door wheel handle button tail""".split()
)
_WORN = frozenset(
    "shirt dress jacket coat suit pants shoe boot glove glasses tie scarf armor collar".split()
)


def direction_of(spec: Spec, relation: Relation) -> Direction | None:
    stored = dict(spec.directions)
    return stored[relation] if relation in stored else suggested_direction(spec, relation)


def suggested_direction(spec: Spec, relation: Relation) -> Direction | None:
    subject, words, other = (word_keys(spec.text(span)) for span in relation)
    text = " ".join(words)
    if _is_one_of(subject, _WORN) and _is_one_of(other, _WORN):  # layers of clothing
        return None
    if _ON.fullmatch(text):
        worn = _is_one_of(subject, _WORN) and len(words) == 1
        rests = not (
            worn or _is_one_of(subject, _NEVER_RESTING) or _is_one_of(other, _NOT_RESTED_ON)
        )
        return (-1, 0) if rests else None
    return next((way for way, rule in _RULES.items() if re.fullmatch(rule, text)), None)


def _is_one_of(name: list[str], nouns: frozenset[str]) -> bool:
    return name[-1] in nouns or name[-1].removesuffix("s") in nouns
