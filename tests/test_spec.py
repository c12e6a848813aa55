"""The text form, edits and the editor's actions."""

from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.spec import Spec, apply_edits, find_words, to_text
from semantic_binding.binding.spec.actions import act
from semantic_binding.binding.spec.directions import direction_of
from semantic_binding.binding.spec.grammar import _parse_line
from semantic_binding.binding.spec.text import reference
from semantic_binding.binding.spec.view import to_view
from semantic_binding.binding.spec.words import WordIndex

PROMPT = "a grey fluffy bear chasing a small ball, red hair, blue hair"
# The stored format, version 1. This text must open whole in every later release.
STORED = """bear: grey, fluffy
ball: small
hair@"red hair": red
hair@"blue hair": blue
bear > chasing > ball
[a grey fluffy bear]"""
BASE = apply_edits(Spec(PROMPT), STORED)

PIECES = "a a red Red hair hair cat café 猫 🐱 1 x_y 's - # , : > @ [ ] \" ( ) \\( "
PIECES += "(a:1.2) <lora:a:1> embedding:a"
prompts = st.one_of(
    st.text(max_size=40),
    st.lists(st.sampled_from([*PIECES.split(), *" " * 12, "\n"]), max_size=50).map("".join),
)


@st.composite
def specs(draw):
    index = WordIndex(draw(prompts) + " a red cat, a red hat " + draw(prompts))
    cuts = [at for at in range(len(index.keys) + 1) if draw(st.integers(0, 3)) < 3]
    spans = [index.span(a, b) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    entities = spans[draw(st.booleans()) :: 2]
    others = [span for span in spans if span not in entities]
    if not entities or not others:
        return Spec(index.prompt, frozenset(entities), phrases=frozenset(others))
    entity, other = st.sampled_from(entities), st.sampled_from(others)
    triples = draw(st.frozensets(st.tuples(entity, other, entity), max_size=3))
    return Spec(
        index.prompt,
        frozenset(entities),
        draw(st.frozensets(st.tuples(entity, other), min_size=1, max_size=4)),
        frozenset(triple for triple in triples if triple[0] != triple[2]),
        draw(st.frozensets(st.sampled_from(spans), max_size=2)),
    )


def test_the_stored_form_is_read_and_written_unchanged():
    assert to_text(BASE) == STORED
    assert sorted(BASE.entities) == [(14, 18), (35, 39), (45, 49), (56, 60)]


@given(specs())
def test_the_text_form_round_trips(spec):
    again = apply_edits(Spec(spec.prompt), to_text(spec))
    assert again == spec
    assert not again.notes


@given(specs())
def test_the_view_spells_the_prompt(spec):
    view = to_view(spec)
    assert (
        "".join(a + b for a, b in zip(view["gaps"], [*view["words"], ""], strict=True))
        == spec.prompt
    )


@pytest.mark.parametrize(
    "change",
    [
        str.upper,
        lambda text: text.replace(" ", "  \t").replace(":", " : "),
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n") + "\r\n",
        lambda text: text.replace('@"', "@\u201c").replace('":', "\u201d:").replace(" ", "\u00a0"),
        lambda text: f"# mine\n{text}",
    ],
)
def test_edits_as_people_paste_them(change):
    assert apply_edits(Spec(PROMPT), change(STORED)) == BASE


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bear >", "is none of"),
        ("bear: grey > ball", "is none of"),
        ('hair@"blue hair', "not closed"),
        ('hair@"blue"', "must contain"),
        ("bear: !", "holds no word"),
    ],
)
def test_a_malformed_line_gets_its_number_and_cause(line, cause):
    with pytest.raises(BindingError, match=f"line 3: .*{cause}"):
        apply_edits(BASE, f"ball\n\n{line}")


def test_edits_survive_a_changed_prompt_and_list_what_left_it():
    spec = apply_edits(Spec("now blue hair and a bear"), STORED)
    assert to_text(spec).startswith("hair: blue\n# Skipped line 1")
    assert any('line 2 of the edits: "ball" is not in the prompt' in note for note in spec.notes)


def test_an_ambiguous_word_is_not_guessed():
    spec = apply_edits(BASE, "hair: small")
    assert spec == BASE
    assert 'hair@"red hair" or hair@"blue hair"' in spec.notes[0]


def test_removing_an_entity_takes_its_bindings():
    assert to_text(apply_edits(BASE, "- bear\n- hair\n- [a grey fluffy bear]")) == "ball: small"


def test_limits():
    with pytest.raises(BindingError, match="limit is 200,000"):
        apply_edits(BASE, "ball\n" * 50_000)
    words = [f"w{i}" for i in range(300)]
    with pytest.raises(BindingError, match=r"Line 257 .* 256 entities"):
        apply_edits(Spec(" ".join(words)), "\n".join(words))


def test_moving_an_attribute_and_back_leaves_the_users_lines():
    own = "# mine\nunicorn: pink"
    moved = act(BASE, own, "attach", [(1, 2), (7, 8)])
    assert moved == f"{own}\n[for] {PROMPT}\n  - bear: grey\n  ball: grey"
    assert act(BASE, moved, "attach", [(1, 2), (3, 4)]) == own


def test_reverse_link_and_remove():
    def lines(verb, *places):
        return [line.strip() for line in act(BASE, "", verb, places).splitlines()[1:]]

    assert lines("reverse", (4, 5)) == ["- bear > chasing > ball", "ball > chasing > bear"]
    assert lines("link", (5, 6), (9, 10), (3, 4)) == ['hair@"red hair" > a@"chasing a" > bear']
    assert lines("remove", (7, 8)) == ["- ball"]
    assert lines("entity", (6, 8)) == ["small ball"]
    with pytest.raises(BindingError, match="no longer in the prompt"):
        act(BASE, "", "remove", [(40, 41)])


@given(specs(), st.data())
def test_any_attribute_can_be_moved_to_any_entity(spec, data):
    assume(spec.attributes)
    _, attribute = data.draw(st.sampled_from(sorted(spec.attributes)))
    entity, index = data.draw(st.sampled_from(sorted(spec.entities))), WordIndex(spec.prompt)
    after = apply_edits(spec, act(spec, "", "attach", [*map(index.bounds, (attribute, entity))]))
    assert {e for e, a in after.attributes if a == attribute} == {entity}
    assert after.entities == spec.entities


@pytest.mark.parametrize(
    ("text", "direction"),
    [
        ("cat > left of > dog", (0, -1)),
        ("cat > sitting to the LEFT of > dog", (0, -1)),
        ("cat > on the right-hand side of > dog", (0, 1)),
        ("cat > right above > dog", (-1, 0)),
        ("cat > on top of > car", (-1, 0)),
        ("cat > sleeping on > car", (-1, 0)),
        ("cat > on > table", (-1, 0)),
        ("bird > flying over > lake", (-1, 0)),
        ("cat > underneath > table", (1, 0)),
        ("cat > on the bottom of > table", (1, 0)),
        ("rose > painted on > vase", None),
        ("clock > hanging on > wall", None),
        ("clock > on > wall", None),
        ("cat > on > background", None),
        ("logo > on > mug", None),
        ("shirt > on > man", None),
        ("shirt > under > jacket", None),
        ("sword > in the left hand of > knight", None),
        ("man > holding in his left > hand", None),
        ("ice > left on > ground", None),
        ("cat > right next to > dog", None),
    ],
)
def test_directions(text, direction):
    spec = apply_edits(Spec(text.replace(" > ", " ")), text)
    assert len(find_words(spec.prompt)) > 2
    assert direction_of(spec, *spec.relations) == direction


PEOPLE = "a tall woman in a red dress left of a man with a blue hat, at dusk"
SUBJECTS = """woman: tall
dress: red
man
hat: blue
woman > left of > man
[subject] woman: a tall woman in a red dress
[parts] woman: dress
[place] woman: left
[subject] man: a man with a blue hat
[parts] man: hat
[box] man: 50, 0, 100, 87.5
[count] man: 2
[direction] woman > left of > man: left"""
CAST = apply_edits(Spec(PEOPLE), SUBJECTS)


def owned(spec):
    return {spec.text(s.noun): [*map(spec.text, sorted(s.words))] for s in spec.subjects}


def test_subjects_are_read_and_written_unchanged():
    assert to_text(CAST) == SUBJECTS
    woman, man = CAST.subjects
    assert (woman.place, man.box, man.count) == ("left", (50, 0, 100, 87.5), 2)


@pytest.mark.parametrize("line", [*SUBJECTS.splitlines()[5:], "[subject] man"])
def test_the_subject_lines_are_malformed_in_the_first_format(line):
    with pytest.raises(BindingError, match="is none of"):
        _parse_line(line)


def test_a_phrase_that_spells_a_label_is_still_a_phrase():
    assert to_text(apply_edits(Spec("a box in a place"), "[box]\n[ place ]")) == "[box]\n[place]"


@pytest.mark.parametrize(
    ("edits", "woman", "man"),
    [
        ("[subject] man: red", ["a tall woman in a", "dress"], ["red", "a man with a blue hat"]),
        (
            "- dress: red\nhat: red",
            ["a tall woman in a", "dress"],
            ["red", "a man with a blue hat"],
        ),
        ("hat: red", ["a tall woman in a", "dress"], ["a man with a blue hat"]),
        ("- [subject] woman: red dress", ["a tall woman in a"], ["a man with a blue hat"]),
        ("- [subject] woman: tall woman", ["a", "woman in a red dress"], ["a man with a blue hat"]),
        ("[parts] woman: blue hat", ["a tall woman in a red dress", "blue hat"], ["a man with a"]),
        ("- [subject] man", ["a tall woman in a red dress"], None),
        ("- man", ["a tall woman in a red dress"], None),
        ("[subject] woman: man", ["a tall woman in a red dress", "a man with a blue hat"], None),
    ],
)
def test_edits_move_words_between_subjects(edits, woman, man):
    spec = apply_edits(CAST, edits)
    assert [note[:12] for note in spec.notes] == ["Check line 1"] * (edits == "hat: red")
    assert (owned(spec)["woman"], owned(spec).get("man")) == (woman, man)


@pytest.mark.parametrize(
    ("edit", "direction"), [(": above", (-1, 0)), (": none", None), (": left", (0, -1))]
)
def test_a_direction_is_stored_and_editable(edit, direction):
    spec = apply_edits(CAST, f"[direction] woman > left of > man{edit}")
    assert direction_of(spec, *spec.relations) == direction
    assert apply_edits(Spec(PEOPLE), to_text(spec)) == spec
    without = apply_edits(spec, "- [direction] woman > left of > man")
    assert direction_of(without, *without.relations) is None


@pytest.mark.parametrize(
    "line",
    [
        "[place] woman: north",
        "[place] woman",
        "[box] man: 0, 0, 50",
        "[box] man: 60, 0, 50, 100",
        "[box] man: nan, 0, 50, 100",
        "[count] man: 0",
        "[count] man: many",
        "[parts] man",
        "[direction] man: left",
    ],
)
def test_a_malformed_subject_line_shows_its_form(line):
    with pytest.raises(BindingError, match=rf"line 1: write it as in `\{line.split()[0]}"):
        apply_edits(CAST, line)


def test_a_line_about_something_that_is_no_subject_lists_the_subjects():
    spec = apply_edits(CAST, "[place] hat: left")
    assert spec == CAST
    assert '"hat" is not a subject. They are: woman, man.' in spec.notes[0]


@given(specs(), st.data())
def test_any_subject_edits_keep_words_apart_and_round_trip(spec, data):
    index = WordIndex(spec.prompt)
    first = st.integers(0, len(index.keys) - 1)
    span = st.builds(
        lambda a, n: index.span(a, min(a + n, len(index.keys))), first, st.integers(1, 4)
    )
    forms = st.sampled_from(
        ["[subject] {}: {}", "- [subject] {}: {}", "[parts] {}: {}", "{}: {}", "- {}"]
    )
    for form, *spans in data.draw(st.lists(st.tuples(forms, span, span), max_size=6)):
        spec = apply_edits(spec, form.format(*(reference(index, s) for s in spans)))
    words = sorted(span for subject in spec.subjects for span in subject.words)
    assert not any(a.overlaps(b) for a, b in pairwise(words))
    assert all(s.owns(part) for s in spec.subjects for part in (s.noun, *s.parts))
    assert apply_edits(Spec(spec.prompt), to_text(spec)).subjects == spec.subjects


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(":", "\uff1a").replace(",", "\uff0c").replace(">", "\uff1e"),
        lambda text: (
            text.replace("[", "\uff3b").replace("]", "\uff3d").replace("50", "\uff15\uff10")
        ),
        lambda text: text.replace("\n- ", "\n\u2013 "),
        lambda text: "\ufeff" + text.upper().replace("\n", "\r\n"),
    ],
)
def test_subject_edits_as_people_paste_them(change):
    edits = f"{SUBJECTS}\n- dress: red\n- [place] woman\nwoman: tall, red"
    assert apply_edits(Spec(PEOPLE), change(edits)) == apply_edits(Spec(PEOPLE), edits)


def test_a_name_with_full_width_punctuation_keeps_its_meaning():
    spec = apply_edits(Spec("\u732b\uff0c\u72d7 red"), "\u732b\uff0c\u72d7\n[\u732b\uff0c\u72d7]")
    assert spec.entities == spec.phrases == {(0, 3)}
    assert apply_edits(Spec(spec.prompt), to_text(spec)) == spec


def test_the_text_form_of_a_repeated_prompt_grows_linearly():
    index = WordIndex("a red cube, " * 200)
    pairs = frozenset(zip(index.spans[2::3], index.spans[1::3], strict=True))
    spec = Spec(index.prompt, frozenset(index.spans[2::3]), pairs)
    assert "\ncube@[57]: red@[57]\n" in to_text(spec)
    assert len(to_text(spec)) < 3 * len(spec.prompt)
    assert apply_edits(Spec(spec.prompt), to_text(spec)) == spec
    assert "not in the prompt" in apply_edits(spec, "- cube@[201]").notes[0]


def test_entities_that_applied_lines_add_or_bind_are_chosen():
    read = replace(BASE, chosen=frozenset())
    edits = 'bear: small\nsmall ball > chasing > ball\nred hair\nhair@"blue hair": red\n- blue hair'
    assert {*map(read.text, apply_edits(read, edits).chosen)} == {"bear", "red hair"}
