"""The built-in extractor, and what all extractors share."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.extract import builtin, extract, subjects
from semantic_binding.binding.spec import Spec, apply_edits, to_text
from semantic_binding.binding.spec.directions import direction_of
from semantic_binding.lab.extract import to_row
from test_spec import prompts

TYPED = Path(__file__).with_name("typed_dev.jsonl")
ROWS = [json.loads(line) for line in TYPED.read_text(encoding="utf-8").splitlines()]


def bindings(prompt):
    return to_text(
        replace(extract(prompt), phrases=frozenset(), subjects=(), notes=())
    ).splitlines()


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["prompt"][:30])
def test_typed_prompts(row):
    found = to_row(extract(row["prompt"]))
    assert all(sorted(found[kind]) == sorted(row[kind]) for kind in row if kind != "prompt")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("left of", "right of"),
        ("to the right of", "to the left of"),
        ("above", "below"),
        ("under", "on top of"),
    ],
)
def test_a_relation_and_its_converse_place_the_cat_alike(first, second):
    def cat_from_dog(prompt):
        spec = extract(prompt)
        (relation,) = spec.relations
        sign = 1 if spec.text(relation[0]) == "cat" else -1
        return [sign * part for part in direction_of(spec, relation)]

    assert cat_from_dog(f"a cat {first} a dog") == cat_from_dog(f"a dog {second} a cat") != [0, 0]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (
            "2girls, red hair, blue hair",
            ["2girls", 'hair@"red hair": red', 'hair@"blue hair": blue'],
        ),
        ("1girl, long hair, silver hair", ["1girl", 'hair@"long hair": long, silver']),
        ("a red ball and a ball", ['ball@"red ball": red', 'ball@"a ball"']),
        (
            "a cat on a sofa. The cat is black.",
            ['cat@"a cat": black', "sofa", 'cat@"a cat" > on > sofa'],
        ),
        ("a bird on a tree branch", ["bird", "tree branch", "bird > on > tree branch"]),
        (
            "a king in a cape next to a witch holding a broom",
            [
                "king",
                "cape",
                "witch",
                "broom",
                "king > in > cape",
                "king > next to > witch",
                "witch > holding > broom",
            ],
        ),
        ("a teardrop mango", ["mango: teardrop"]),
        ("in this picture we can see a red bus", ["bus: red"]),
        ("a woman with a hat. She is smiling.", ["woman: smiling", "hat", "woman > with > hat"]),
    ],
)
def test_mentions(prompt, expected):
    assert bindings(prompt) == expected


@pytest.mark.parametrize(
    "prompt",
    [
        "",
        "  \n",
        "🐱🐶",
        "赤い猫と青い犬がいる",
        "красная кошка",
        "un chat rouge et une balle bleue",
        "8k, masterpiece",
    ],
)
def test_nothing_to_read_gives_a_note(prompt):
    spec = extract(prompt)
    assert not spec.entities
    assert len(spec.notes) == 1


@given(
    prompts | st.lists(st.sampled_from([row["prompt"] for row in ROWS]), max_size=4).map(", ".join)
)
def test_any_text_gives_bindings_that_round_trip(prompt):
    spec = extract(prompt)
    assert apply_edits(Spec(prompt), to_text(spec)) == spec


def test_limits():
    with pytest.raises(BindingError, match="20,001 characters; the limit is 20,000"):
        extract("a" * 20_001)
    spec = extract("a red cat. " * 1800)
    assert len(spec.entities) == 256
    assert "first 256 of 1800" in spec.notes[-1]
    assert "words were searched for subjects" in spec.notes[0]


def test_loading_is_small_and_draws_none_of_the_hosts_random_numbers():
    assert builtin.WEIGHTS.stat().st_size + subjects.WEIGHTS.stat().st_size < 40_000_000
    state = torch.get_rng_state()
    builtin.load.__wrapped__()
    subjects.load.__wrapped__()
    assert torch.equal(torch.get_rng_state(), state)


def test_the_extract_command(tmp_path):
    def run(content):
        (tmp_path / "prompts.txt").write_bytes(content)
        boot = Path(__file__).parents[1] / "lab" / "boot.py"
        command = [sys.executable, boot, "extract", tmp_path / "prompts.txt"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    rows = run(b"\xef\xbb\xbfa red cube\r\n\r\na blue ball").stdout.splitlines()
    assert [json.loads(row)["attributes"] for row in rows] == [
        [["cube", "red"]],
        [["ball", "blue"]],
    ]
    assert json.loads(rows[0])["subjects"] == [
        {"noun": "cube", "spans": [[0, 10]], "parts": [], "place": None, "count": 1}
    ]
    assert 'line 2: expected a JSON object with a "prompt"' in run(b'{"prompt": "a"}\n[]').stderr
