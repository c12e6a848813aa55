"""Who is there, who owns what, and where they stand."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from semantic_binding.binding.extract import extract
from semantic_binding.binding.extract.placing import count_of
from semantic_binding.binding.spec import find_words
from semantic_binding.binding.spec.directions import direction_of
from semantic_binding.lab.parser import marks
from test_spec import prompts

# In the notation of lab/parser/marks.py. Small words such as "and" may go either way.
MARKED = [
    "<1 a tall woman in a red coat> greets <2 an old man with a cane> at a station, 35mm",
    "<1 A girl> and <2 a boy> sit in a boat. <2 He wears a green cap>. <1 Her dress is white>.",
    "<1 Nina> and <2 Oskar> cook dinner. <2 Oskar has a grey beard>. <1 Nina wears a blue apron>.",
    "<1L The woman on the left has black hair>. <2R The woman on the right wears a yellow hat>.",
    "two dogs in a park, <1 one with a red collar>, <2 the other with a blue scarf>",
    "2girls, cafe BREAK <1 1girl, red hair, white dress> BREAK <2 1girl, blue hair, black suit>",
    "2boys, street AND <1 1boy, white hair, hoodie> AND <2 1boy, black hair, glasses>",
    "2girls, park¶<1 pink hair, yellow coat, boots>¶<2 green hair, grey sweater, scarf>",
    r"2girls, <1 saber \(fate\), blonde hair, armor>, <2 tohsaka rin, black hair, red sweater>",
    '<1 a 6" red nail> and <2 a 12" blue ruler>',
    "<1 a blue Ford Focus> and <2 a red bus>",
    "<1 a red Porsche 911> and <2 a blue Boeing 747>",
    "<1 girl w/ red hat>",
    "Las Vegas, <1 red car>, <2 blue sign>",
    "replace the cat with <1 a dalmatian>",
    "<1L 左边是一个穿红裙子的女孩>，<2R 右边是一个戴蓝帽子的男孩>，水彩",  # noqa: RUF001
    "<1 eine Frau mit rotem Hut> BREAK <2 ein Mann mit einer blauen Jacke>",
    "два человека в парке BREAK <1 девушка, красное платье> BREAK <2 мужчина, синий костюм>",
    "a misty valley at dawn, pine trees, soft light",
]


def owners(spec):
    """The number of each word's subject, or 0."""
    return {
        word: next((n for n, s in enumerate(spec.subjects, 1) if s.owns(word)), 0)
        for word in find_words(spec.prompt)
    }


def check_invariants(spec):
    words = find_words(spec.prompt)
    starts, ends = {word.start for word in words}, {word.end for word in words}
    spans = [
        *spec.entities,
        *spec.phrases,
        *(s for b in spec.attributes | spec.relations for s in b),
    ]
    for subject in spec.subjects:
        spans += [subject.noun, *subject.words, *subject.parts]
        for inner in (subject.noun, *subject.parts):
            assert any(w.start <= inner.start and inner.end <= w.end for w in subject.words)
    assert all(start in starts and end in ends and start < end for start, end in spans)
    assert all(sum(s.owns(word) for s in spec.subjects) <= 1 for word in words)
    assert all(sum(e.overlaps(word) for e in spec.entities) <= 1 for word in words)
    assert {e for e, _ in spec.attributes} | {
        e for r in spec.relations for e in r[::2]
    } <= spec.entities
    assert [s.noun for s in spec.subjects] == sorted(s.noun for s in spec.subjects)


@pytest.mark.parametrize("marked", MARKED)
def test_each_word_has_its_owner(marked):
    prompt, labels = marks.parse(marked)
    spec = extract(prompt)
    found = {w: n for w, n in owners(spec).items() if spec.text(w) not in ("and", "the")}
    assert found == {word: labels[word.start].owner for word in found}
    places = {label.owner: label.place for label in labels if label.place}
    assert {n: s.place for n, s in enumerate(spec.subjects, 1) if s.place} == places
    check_invariants(spec)


def test_nouns_and_parts():
    spec = extract("A knight in a red cape meets a witch. The witch holds a broom but no wand.")
    found = [(spec.text(s.noun), [*map(spec.text, sorted(s.parts))]) for s in spec.subjects]
    assert found == [("knight", ["cape"]), ("witch", ["broom"])]


@pytest.mark.parametrize(
    ("first", "second"), [("Ford Focus", "bus"), ("Porsche 911", "Boeing 747")]
)
def test_a_make_keeps_its_colour(first, second):
    spec = extract(f"a blue {first} and a red {second}")
    found = [(spec.text(entity), spec.text(look)) for entity, look in sorted(spec.attributes)]
    assert found == [(first, "blue"), (second, "red")]


def test_a_structured_prompt():
    for prompt in (
        '{"scene": "harbor", "people": [{"who": "sailor", "hat": "red cap"}, '
        '{"who": "nun", "holding": "blue book"}], "style": "etching"}',
        "<scene>harbor</scene><person>a sailor, red cap</person><person>a nun, blue book</person>",
    ):
        spec = extract(prompt)
        found = {spec.text(word): number for word, number in owners(spec).items()}
        words = ("harbor", "sailor", "red", "cap", "nun", "blue", "book")
        assert [found[word] for word in words] == [0, 1, 1, 1, 2, 2, 2]


def test_tags_with_no_clear_owner_stay_with_the_scene_and_the_note_shows_blocks():
    spec = extract("2girls, green hair, black hair, red coat, white dress, smile")
    assert not spec.subjects
    (example,) = re.findall(r"block: (.*)", *spec.notes)
    assert len(extract(example).subjects) == 2
    assert not extract(example).notes


def test_quoted_text_and_artists_are_no_subjects():
    spec = extract('a clown holding a sign that says "a cat and a dog", painted by ann lee')
    assert [spec.text(subject.noun) for subject in spec.subjects] == ["clown"]


def test_what_an_edit_takes_away_is_not_wanted():
    for prompt in ("replace the cat with a dalmatian", "Remove the cat. Add a dalmatian."):
        spec = extract(prompt)
        assert [*map(spec.text, spec.entities)] == ["dalmatian"]


@pytest.mark.parametrize(
    ("phrase", "count"),
    [
        ("three red apples", 3),
        ("12 eggs", 12),
        ("a dozen roses", 12),
        ("two women", 2),
        ("a pair of swans", 2),
        ("三只小猫", 3),
        ("a pair of boots", 1),
        ('6" nails', 1),
        ("two-story houses", 1),
        ("5 year old twins", 1),
        ("a 3 wheel bus", 1),
        ("十五个苹果", 1),
    ],
)
def test_counts(phrase, count):
    assert count_of(phrase) == count


def test_counts_reach_the_subjects():
    assert [s.count for s in extract("three apples and a pear on a table").subjects] == [3, 1]


def ways(prompt):
    spec = extract(prompt)
    found = ((r, direction_of(spec, r)) for r in sorted(spec.relations))
    return [(spec.text(r[0]), way, spec.text(r[2])) for r, way in found if way]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("to the left of a dog is a cat", ("cat", (0, -1), "dog")),
        ("To the right of a red vase stands a blue lamp.", ("lamp", (0, 1), "vase")),
        ("a dog with a cat to its left", ("cat", (0, -1), "dog")),
        ("A dog is sleeping. To its right is a cat.", ("cat", (0, 1), "dog")),
        ("Below a red kite stands a boy.", ("boy", (1, 0), "kite")),
        ("一只猫在一只狗的左边", ("猫", (0, -1), "狗")),
    ],
)
def test_sides_that_are_said_in_another_order(prompt, expected):
    assert ways(prompt) == [expected]


@pytest.mark.parametrize(
    "prompt",
    [
        "socks on a girl",
        "a man on a phone",
        "passengers on a bus",
        "passengers sitting on a train",
        "a woman on a laptop",
        "a cube is not left of a ball",
        "a cube that isn't above a ball",
        "a cube, never to the right of a ball",
        "a knight with a sword in his left hand and a dog",
    ],
)
def test_no_direction(prompt):
    assert ways(prompt) == []


_clean = st.sampled_from([marks.parse(marked)[0] for marked in MARKED])
_glue = st.sampled_from([", ", ". ", "\n", " BREAK ", "\u00ad", "<b>", '"', "\uff0c", "&amp;"])


@given(st.lists(prompts | _clean | _glue, max_size=5).map("".join))
def test_any_text_gives_a_valid_spec(prompt):
    check_invariants(extract(prompt))
