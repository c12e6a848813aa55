"""The plain forms of prompt that the benchmarks write. Every one must be read right."""

import random

import pytest
from semantic_binding.binding.extract import extract
from semantic_binding.binding.spec.directions import direction_of

ANIMALS = ["cat", "dog", "pig", "bird"]
SHAPES = ["square", "ring", "cross", "triangle"]
COLOURS = ["red", "green", "blue", "yellow", "white", "purple", "orange", "black", "pink", "cyan"]
WAYS = {"left of": (0, -1), "right of": (0, 1), "above": (-1, 0), "below": (1, 0)}


def read(prompt):
    spec = extract(prompt)
    return spec, [
        (
            spec.text(subject.noun),
            [spec.text(span) for span in sorted(subject.words)],
            [spec.text(span) for span in sorted(subject.parts)],
            subject.place,
        )
        for subject in spec.subjects
    ]


@pytest.mark.parametrize(
    ("form", "places"),
    [
        ("{}, and {}", [None, None]),
        ("{}, and {}", ["left", "right"]),
        ("{}, and {}", ["right", "left"]),
        ("{}, {}, and {}", [None, None, None]),
        ("{} riding {}", [None, None]),
        ("{} hugging {}", [None, None]),
    ],
)
def test_characters(form, places):
    rng = random.Random(0)
    for _ in range(40):
        expected = []
        for place in places:
            noun, (hat, coat) = rng.choice(ANIMALS), rng.sample(COLOURS, 2)
            where = f" on the {place}" if place else ""
            words = f"a {noun}{where} wearing a {hat} hat and a {coat} coat"
            expected.append((noun, [words], ["hat", "coat"], place))
        scene = rng.choice(["", ", on a teal background"])
        spec, found = read(form.format(*(words for _, (words,), *_ in expected)) + scene)
        assert found == expected, spec.prompt
        assert not any(direction_of(spec, relation) for relation in spec.relations), spec.prompt


@pytest.mark.parametrize(("link", "count"), [("and", 2), ("and", 3), *((way, 2) for way in WAYS)])
def test_shapes(link, count):
    rng = random.Random(0)
    for _ in range(30):
        shapes = list(zip(rng.sample(COLOURS, count), rng.sample(SHAPES, count), strict=True))
        spec, found = read(f" {link} ".join(f"a {colour} {noun}" for colour, noun in shapes))
        assert found == [(noun, [f"a {colour} {noun}"], [], None) for colour, noun in shapes]
        assert [(spec.text(a), spec.text(e)) for e, a in sorted(spec.attributes)] == shapes
        nouns = [subject.noun for subject in spec.subjects]
        assert sorted(spec.entities) == nouns
        ways = [(r[0], r[2], direction_of(spec, r)) for r in spec.relations]
        assert ways == ([(*nouns, WAYS[link])] if link in WAYS else []), spec.prompt
