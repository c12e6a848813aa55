"""The instruction that asks an LLM for a prompt's bindings. `reply.py` reads the answer."""

import json
import re

from ..spec import check_length
from .pasted import Pasted
from .prompt import HAN, QUOTATION, sentences

_TASK = """List what an image prompt asks to see, as one JSON object.
- "objects": each person, animal or main object, with its noun as "name" and the words that say \
how it looks (colour, material, size, shape, pose) as "attributes". List a noun twice if it names \
two things.
- "parts", inside an object: what it is made of, wears or holds, each with "name" and "attributes".
- "place", inside an object: left, right, top, bottom or center, only if the prompt says so.
- "scenery": the things around them, each with "name" and "attributes".
- "relations": [subject, words, object] for each position or action that links two things.
- Copy words from the prompt exactly. Add none.
- Leave out style, quality and camera words, counts, and anything the prompt says is absent.
Answer with the JSON alone."""


def _thing(name: str, *looks: str, **more: object) -> dict[str, object]:
    return {"name": name, "attributes": looks, **more}


_EXAMPLES = {
    "a photo of a small tin robot pushing a yellow wheelbarrow in a misty orchard, sharp focus": {
        "objects": [_thing("robot", "small", "tin"), _thing("wheelbarrow", "yellow")],
        "scenery": [_thing("orchard", "misty")],
        "relations": [["robot", "pushing", "wheelbarrow"], ["robot", "in", "orchard"]],
    },
    "masterpiece, on the left a sailor with a grey beard, no hat. He wears a striped scarf": {
        "objects": [
            _thing(
                "sailor", place="left", parts=[_thing("beard", "grey"), _thing("scarf", "striped")]
            )
        ],
        "scenery": [],
        "relations": [["sailor", "with", "beard"], ["sailor", "wears", "scarf"]],
    },
}


def instruction(prompt: str) -> str:
    """The LLM sees the prompt as the other extractors do: no weights, markup or quoted text."""
    check_length(prompt)
    prompt = Pasted(prompt).text
    parts = [_TASK, *(f"Prompt: {p}\nJSON: {json.dumps(a)}" for p, a in _EXAMPLES.items())]
    words = ([t.spelling(prompt) for t in sentence] for sentence in sentences(prompt))
    plain = ". ".join(" ".join(sentence) for sentence in words).replace(QUOTATION, "(text)")
    plain = re.sub(r" (?=,|'[sS]\b)| ([-/]) ", r"\1", plain)
    plain = re.sub(rf"({HAN.pattern}) (?={HAN.pattern})", r"\1", plain)
    return "\n\n".join([*parts, f"Prompt: {plain}\nJSON:"])
