"""The instruction that asks an LLM for a prompt's bindings. `reply.py` reads the answer."""

import json
import re

from ..spec import check_length
from .prompt import QUOTATION, sentences

_TASK = """List what an image prompt asks to see, as one JSON object.
- "objects": every visible thing, with its noun as "name" and the words that say how it looks \
(colour, material, size, shape, pose) as "attributes". List a noun twice if it names two things.
- "relations": [subject, words, object] for each position or action that links two objects.
- Copy words from the prompt exactly. Add none.
- Leave out style, quality and camera words, counts, and anything the prompt says is absent.
Answer with the JSON alone."""

_EXAMPLES = {
    "a photo of a small tin robot pushing a yellow wheelbarrow, sharp focus": (
        [("robot", ["small", "tin"]), ("wheelbarrow", ["yellow"])],
        [["robot", "pushing", "wheelbarrow"]],
    ),
    "masterpiece, a sailor with a grey beard, striped scarf, no hat": (
        [("sailor", []), ("beard", ["grey"]), ("scarf", ["striped"])],
        [["sailor", "with", "beard"]],
    ),
}


def instruction(prompt: str) -> str:
    """The LLM sees the prompt as the other extractors do: no weights, markup or quoted text."""
    check_length(prompt)
    parts = [_TASK]
    for example, (things, relations) in _EXAMPLES.items():
        objects = [{"name": name, "attributes": looks} for name, looks in things]
        answer = json.dumps({"objects": objects, "relations": relations})
        parts.append(f"Prompt: {example}\nJSON: {answer}")
    words = ([t.spelling(prompt) for t in sentence] for sentence in sentences(prompt))
    plain = ". ".join(" ".join(sentence) for sentence in words).replace(QUOTATION, "(text)")
    plain = re.sub(r" (?=,|['\u2019][sS]\b)| ([-/]) ", r"\1", plain)
    return "\n\n".join([*parts, f"Prompt: {plain}\nJSON:"])
