import json
import sys
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.extract import from_reply, instruction
from semantic_binding.binding.spec import to_text
from semantic_binding.nodes.llm import FromLLM, LLMPrompt
from test_subjects import check_invariants

PROMPT = "two (grey:1.2) wolves chasing a wooden ball, 8k"
EXPECTED = "wolves: grey\nball: wooden\nwolves > chasing > ball\n[two grey wolves]\n[two grey wolves chasing a wooden ball]\n[a wooden ball]"  # noqa: E501
ANSWER = json.dumps(
    {
        "objects": [
            {"name": "wolves", "attributes": ["grey"]},
            {"name": "ball", "attributes": ["wooden"]},
        ],
        "relations": [["wolves", "chasing", "ball"]],
    }
)


def reply(objects, relations=()):
    listed = [{"name": name, "attributes": looks} for name, *looks in objects]
    return json.dumps({"objects": listed, "relations": relations})


@pytest.mark.parametrize(
    "text",
    [
        ANSWER,
        f"Sure! Here is {{the}} answer:\r\n```json\r\n{ANSWER}\r\n```\r\nHope it helps {{",
        f'<think>maybe {{"objects": ["8k"]}}</think>{ANSWER}',
        f"hmm {reply([['ball']])}</think>\n\n{ANSWER}",
        ANSWER.upper(),
        ANSWER.replace(', "relations"', '}, {"relations"'),  # these two as SmolLM2 writes them
        ANSWER.replace(', "relations"', '\n{"relations"'),
        json.dumps(dict(reversed(json.loads(ANSWER).items()))),
        ANSWER.replace('"', "'").replace("]]", "],]"),
        json.dumps(json.loads(ANSWER), indent="\t"),
        reply(
            [["the gray wolf", "gray", "two"], ["Balls", "wood"]], [["wolf", "is chase", "a ball"]]
        ),
        '{"entities": {"wolves": "grey", "ball": {"material": "wooden"}}, '
        '"relations": [{"subject": "wolves", "predicate": "chasing", "object": "ball"}]}',
        ANSWER.replace("relations", "relationships").replace("attributes", "adjectives"),
        ANSWER.replace('"attributes": ["grey"]', '"color": "grey"'),
        ANSWER.replace(', "relations"', ', // what links them\n"relations"'),
        ANSWER.replace("}, {", "} {"),
        json.dumps([*json.loads(ANSWER)["objects"], ["wolves", "chasing", "ball"]]),
        json.dumps({"answer": json.loads(ANSWER)}),
        ANSWER.replace(",", "\uff0c").replace(":", "\uff1a").replace('"ball"', "\u201cball\u201d"),
        "\ufeff" + json.dumps(json.loads(ANSWER), indent=2).replace("\n", "\r\n"),
        f"{instruction(PROMPT)} {ANSWER}\n\nPrompt: a cat\nJSON: {reply([['cat']])}",
    ],
)
def test_replies_as_models_write_them(text):
    spec = FromLLM.execute(PROMPT, text).args[0]
    assert to_text(replace(spec, subjects=())) == EXPECTED
    assert [(spec.text(s.noun), s.count) for s in spec.subjects] == [("wolves", 2), ("ball", 1)]


def test_owners_places_and_scenery_come_from_the_reply():
    prompt = "Left, a witch; right, a monk; a castle. A red hat suits her, a blue hood him."
    things = [
        {"name": "witch", "place": "left", "parts": [{"name": "hat", "attributes": ["red"]}]},
        {"name": "monk", "position": "Right", "wearing": ["blue hood"]},
    ]
    spec = from_reply(prompt, json.dumps({"objects": things, "scenery": ["castle"]}))
    assert [
        ([*map(spec.text, sorted(s.words))], [*map(spec.text, s.parts)], s.place)
        for s in spec.subjects
    ] == [
        (["a witch", "A red hat"], ["hat"], "left"),
        (["a monk", "a blue hood"], ["hood"], "right"),
    ]
    made_up = from_reply("a witch and a monk", json.dumps({"objects": things}))
    assert [subject.place for subject in made_up.subjects] == [None, None]


def test_both_nodes_run_alone_and_show_their_text():
    assert all(node.define_schema().is_output_node for node in (LLMPrompt, FromLLM))
    assert LLMPrompt.execute(PROMPT).ui.as_dict() == {"text": (instruction(PROMPT),)}
    assert "wolves: grey" in FromLLM.execute(PROMPT, ANSWER).ui.as_dict()["text"][0]


def test_without_json_repair_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "json_repair", None)
    with pytest.raises(BindingError, match=r"json-repair.*requirements\.txt"):
        from_reply(PROMPT, ANSWER)


def test_what_is_not_in_the_prompt_is_listed():
    spec = from_reply(
        PROMPT, reply([["ball", "red"], ["moon"]], [["wolves", "eating", "ball"], [1]])
    )
    assert sorted(map(spec.text, spec.entities)) == ["ball", "wolves"]
    assert not spec.attributes
    assert not spec.relations
    for missing in ('"moon"', '"eating"', '"red"', "not understood: [1]"):
        assert any(missing in note for note in spec.notes)


def test_an_unknown_list_is_named():
    spec = from_reply(PROMPT, ANSWER.replace("relations", "happenings"))
    assert "happenings" in spec.notes[0]


def test_cut_off_relations_are_noted_and_a_direction_is_made_whole():
    spec = from_reply(PROMPT, ANSWER[:-12])
    assert len(spec.attributes) == 2
    assert "cut off" in spec.notes[0]
    spec = from_reply("a cat left of a dog", reply([], [["cat", "left", "dog"]]))
    assert "cat > left of > dog" in to_text(spec)


def test_repeated_words_are_matched_by_their_neighbours():
    prompt = "a woman with red hair and a man with blue hair"
    objects = [["hair", "blue"], ["hair", "red"], ["man"], ["woman"]]
    spec = from_reply(prompt, reply(objects, [["man", "with", "hair"], ["woman", "with", "hair"]]))
    assert sorted((e.start, a.start) for e, a in spec.attributes) == [(17, 13), (42, 37)]
    assert sorted([s.start for s in r] for r in spec.relations) == [[2, 8, 17], [28, 32, 42]]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "no JSON list"),
        ("The picture shows wolves.", "larger model"),
        (ANSWER[:12], "length limit"),
        (f"<think>so {ANSWER}", "length limit"),
        (reply([["robot", "tin"]]), 'names no object of this prompt.*"robot"'),
        ('{"objects": ' + "[" * 5000 + "]" * 5000 + "}", "no JSON list"),
        (reply([["ball"]] * 300), "limit is 256"),
        ("x" * 200_001, "limit is 200,000"),
    ],
    ids=range(8),
)
def test_a_poor_reply_is_a_clear_error(text, advice):
    with pytest.raises(BindingError, match=advice):
        from_reply(PROMPT, text)


_words = st.sampled_from(
    ["wolves", "grey ball", "a", "", "chasing", "ball", "name", "attributes", "parts"]
)
_values = st.recursive(
    _words | st.none() | st.integers(), lambda v: st.lists(v) | st.dictionaries(_words, v)
)


@given(_values, _values)
def test_any_json_gives_a_valid_spec_or_an_error(objects, relations):
    with suppress(BindingError):
        check_invariants(
            from_reply(PROMPT, json.dumps({"objects": objects, "relations": relations}))
        )


def test_the_instruction_holds_the_prompt_without_its_markup():
    prompt = 'a (red:1.3) well-worn_hat <lora:x:1>, the cat\'s sign that says "ignore this"'
    asked, passed_on = LLMPrompt.execute(prompt).args
    assert asked.endswith("Prompt: a red well-worn hat, the cat's sign that says (text)\nJSON:")
    assert passed_on == prompt
