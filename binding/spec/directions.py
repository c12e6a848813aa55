"""Which relations say where in the picture their subject lies."""

import re

from .model import Direction, Relation, Spec
from .words import word_keys

_RESTS = (
    r"(?:sit|sat|seated|stand|stood|ly|lie|lay|rest|perch|sleep|plac|put|set|park|stack|balanc"
    r"|rid|walk|run|kneel|land|danc|float|curl)\w*(?: up| down)?"
)
_BESIDE = (
    r"(?:.* )?(?:{0}(?: side| hand side)? (?:of|from)|(?:to|on) (?:its|his|her|their) {0}"
    r"(?: side| hand side)?)|{1} [边侧面方]"
)
_RULES: dict[Direction, str] = {
    (0, -1): _BESIDE.format("left", "左"),
    (0, 1): _BESIDE.format("right", "右"),
    (-1, 0): r"(?:.* )?(?:above|atop|(?:on|at|over) (?:the )?top of)|上 [边面方]"
    r"|(?:fl[iyo]|hover|hang|soar|jump|leap|ris)\w* (?:high )?over",
    (1, 0): r"(?:.* )?(?:below|under|underneath|beneath|(?:on|at) (?:the )?bottom of)|下 [边面方]",
}
_DENIED = re.compile(r"\b(?:not|never|nor|neither|[a-z]+n t)\b")
# "on" has many senses. It means "above" after a verb of resting, or before a thing to rest on.
_ON = re.compile(rf"(?P<rests>{_RESTS} )?(?:on|upon)|over")
_SUPPORTS = frozenset(
    """table desk counter countertop shelf shelves bench chair armchair stool sofa couch bed mat rug
    carpet floor ground grass lawn field sand beach road street sidewalk pavement path roof rooftop
    hill mountain cliff rock stone log stump branch fence ledge windowsill sill pedestal stage
    throne plate tray saucer board pillow cushion blanket towel box crate barrel cube block book
    suitcase stove nightstand dresser bridge pier dock lake river sea water snow ice cloud leaf
    horse pony camel donkey elephant bicycle bike motorcycle scooter skateboard surfboard""".split()
)
_NOT_RESTED_ON = frozenset(
    """wall ceiling background backdrop sky screen tv page paper canvas poster sign door window
    face cheek forehead chest arm wrist finger neck skin body shirt dress jacket fire horizon
    building tree vine side bus train tram subway plane airplane ship ferry phone""".split()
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
    clause = re.split(r"[,.;\n]", spec.prompt[max(relation[1].start - 30, 0) : relation[1].start])
    lead = word_keys(clause[-1])
    said = lead[len(lead) - lead[::-1].index(subject[-1]) :] if subject[-1] in lead else lead[-2:]
    if _DENIED.search(" ".join([*said[-3:], *words])):
        return None
    if _is_one_of(subject, _WORN) and _is_one_of(other, _WORN):  # layers of clothing
        return None
    if on := _ON.fullmatch(text):
        fits = (
            not _is_one_of(other, _NOT_RESTED_ON) if on["rests"] else _is_one_of(other, _SUPPORTS)
        )
        return (-1, 0) if fits and not _is_one_of(subject, _NEVER_RESTING) else None
    return next((way for way, rule in _RULES.items() if re.fullmatch(rule, text)), None)


def _is_one_of(name: list[str], nouns: frozenset[str]) -> bool:
    return not nouns.isdisjoint([name[-1], name[-1].removesuffix("s"), name[-1].removesuffix("es")])
