"""A prompt reads the same however it was pasted, and in a time that grows with its length."""

import textwrap
import unicodedata

import pytest
from semantic_binding.binding.extract import extract, instruction
from semantic_binding.binding.extract.pasted import Pasted
from semantic_binding.binding.spec import to_text

PROSE = (
    'On the left stands a woman with a well-worn red hat, holding a sign that says "open". '
    "On the right, a tall man (Ren\u00e9e's son) wears a blue coat and carries two red lanterns. "
    "The woman has green eyes. Soft light, 35mm."
)
TAGS = "2girls, park\n1girl, red hair, white dress, boots\n1girl, blue hair, black suit, scarf"
WIDE = str.maketrans(",():", "\uff0c\uff08\uff09\uff1a")
PASTES = {
    "crlf": lambda text: text.replace("\n", "\r\n") + "\r\n",
    "cr": lambda text: text.replace("\n", "\r"),
    "byte order mark": lambda text: f"\ufeff{text}",
    "quoted": lambda text: f'"{text}"',
    "curly quoted": lambda text: f"\u201c{text}\u201d",
    "single quoted": lambda text: f"'{text}'",
    "fenced": lambda text: f"```text\n{text}\n```",
    "curly": lambda text: (
        text.replace(' "', " \u201c").replace('"', "\u201d").replace("'", "\u2019")
    ),
    "full width": lambda text: text.translate(WIDE).replace(". ", "\u3002 "),
    "soft hyphens": lambda text: text.replace("woman", "wo\u00adman").replace("ai", "a\u200bi"),
    "bold": lambda text: text.replace("red", "<b>red</b>").replace("\n", "<br>"),
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
    "spaces": lambda text: "  " + text.replace(" ", "\u00a0 ").replace("\n", " \n"),
    "entities": lambda text: text.replace('"', "&quot;").replace(", ", ",&nbsp;"),
}


def reading(prompt):
    spec = extract(prompt)

    def texts(*spans):
        return [Pasted(spec.text(s)).text.replace("\n", " ").replace("- ", "-") for s in spans]

    return (
        texts(*sorted(spec.entities)),
        [texts(*binding) for binding in sorted(spec.attributes | spec.relations)],
        [(texts(s.noun, *sorted(s.parts)), len(s.words), s.place, s.count) for s in spec.subjects],
        spec.notes,
    )


@pytest.mark.parametrize("paste", PASTES)
@pytest.mark.parametrize("prompt", [PROSE, TAGS], ids=["prose", "tags"])
def test_pasted_text_reads_as_the_clean_text(prompt, paste):
    pasted = PASTES[paste](prompt)
    assert Pasted(pasted).text == prompt
    assert reading(pasted) == reading(prompt)
    assert len(reading(prompt)[2]) == 2
    assert instruction(pasted) == instruction(prompt)


@pytest.mark.parametrize("width", range(36, 130, 7))
def test_a_hard_wrapped_paragraph(width):
    wrapped = textwrap.fill(PROSE, width)
    assert Pasted(wrapped).text == PROSE
    assert reading(wrapped) == reading(PROSE)


@pytest.mark.parametrize(
    "prompt",
    [
        "a girl with red hair in a long white dress\na boy with blue hair in a black suit",
        "1girl, red hair, white dress, brown boots\n1boy, blue hair, black suit, red tie",
        '"Stop" on a sign next to a sign that says "Go"',
    ],
)
def test_lines_and_quotes_that_mean_something_stay(prompt):
    assert Pasted(prompt).text == prompt


@pytest.mark.parametrize(
    "piece",
    ["a red cube, ", ".", " ", "\n", '"', "(", "<b>", "a ", "猫", "remove ", "to its left, "],
)
def test_size_grows_with_the_length(piece):
    spec = extract("a cat " + piece * (19_990 // len(piece)) + "x")
    assert len(spec.attributes) + len(spec.relations) <= 4 * 256
    assert len(to_text(spec)) < 3 * len(spec.prompt)
