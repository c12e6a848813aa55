"""Corrections fit a changed prompt, or are named."""

from functools import cache
from itertools import count
from random import Random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.extract import extract
from semantic_binding.binding.spec import Spec, apply_edits, to_text
from semantic_binding.binding.spec.actions import act
from semantic_binding.binding.spec.edits import outcome
from semantic_binding.binding.spec.locating import Locator
from semantic_binding.binding.spec.model import Box
from semantic_binding.binding.spec.words import WordIndex, word_keys

read = cache(extract)
HAT = "a man with a hat, black, and a horse"
COAT = "a woman with a dog in a red coat"
PAIR = "a woman in a red dress and a man in a blue suit, at dusk"
TAGS = "2girls, park BREAK 1girl, red hair, smile, hat BREAK 1girl, blue hair, smile, scarf"


def click(prompt, verb, *names, edits="", value=None):
    """A name is some words, or some words and the number of their occurrence, from 0."""
    index, places = WordIndex(prompt), []
    for text, number in (name if isinstance(name, tuple) else (name, 0) for name in names):
        first = [*index.find(word_keys(text))][number]
        places.append((first, first + len(word_keys(text))))
    return act(read(prompt), edits, verb, places, value)


def looks(spec):
    return {f"{spec.text(e)}: {spec.text(a)}" for e, a in spec.attributes}


def owned(spec):
    return [" ".join(map(spec.text, sorted(subject.words))) for subject in spec.subjects]


@pytest.mark.parametrize(
    ("prompt", "clicked", "changed"),
    [
        (HAT, ("attach", "black", "hat"), "a man with a white hat and a black horse"),
        (HAT, ("attach", "black", "hat"), "a man with a hat, black horse"),
        (COAT, ("attach", "red", "dog"), "a woman with a dog in a blue coat next to a red car"),
        (COAT, ("attach", "red", "dog"), "a woman with a cat in a red coat"),
        ("a bear in a forest", ("remove", "forest"), "a bear next to a green forest ranger"),
        ("a bear in a forest", ("remove", "forest"), "a bear next to a forest ranger"),
        ("an orange cat and a dog", ("attach", "orange", "dog"), "an orange and a dog"),
        (PAIR, ("give", "red dress", "man"), "a woman, a man and a child in a red dress"),
        (TAGS, ("scene", "smile"), TAGS.replace("smile, hat", "hat")),
        ("红色的裙子和一只狗", ("attach", "红色", "狗"), "红色的帽子和一只狗"),
    ],
)
def test_a_correction_whose_words_have_changed_is_skipped_and_named(prompt, clicked, changed):
    edits = click(prompt, *clicked)
    assert apply_edits(read(prompt), edits) != read(prompt)
    spec = apply_edits(read(changed), edits)
    assert spec == read(changed)
    (note,) = set(spec.notes) - set(read(changed).notes)
    assert note.startswith("Skipped the correction")
    assert clicked[1] in note
    assert click(changed, "forget", edits=f"# mine\n{edits}") == "# mine"


@pytest.mark.parametrize(
    "changed",
    [
        f"{COAT} and a red hat",
        f"masterpiece, a red hat, {COAT}",
        "a tall woman walking with her small dog in a (red:1.2) wool coat, snow",
        COAT.upper(),
    ],
)
def test_a_move_follows_its_words(changed):
    spec = apply_edits(read(changed), click(COAT, "attach", "red", "dog"))
    assert not spec.notes
    assert {*map(str.lower, looks(spec))} & {"dog: red", "coat: red"} == {"dog: red"}
    assert ("hat: red" in looks(spec)) == ("hat" in changed)


@pytest.mark.parametrize(
    "changed",
    [
        TAGS.replace("smile, hat", "blush, smile, looking up, hat"),
        TAGS.replace("red hair, smile, hat", "hat, red hair, smile"),
        TAGS.replace("blue hair, smile, scarf", "smile, scarf, blue hair"),
        TAGS.replace("park", "park, smile"),
        TAGS.replace(" BREAK ", "\nBREAK\n"),
        "2girls, park BREAK 1girl, blue hair, smile, scarf BREAK 1girl, red hair, smile, hat",
    ],
)
def test_a_corrected_tag_is_kept_when_other_tags_change(changed):
    spec = apply_edits(read(changed), click(TAGS, "give", "smile hat", ("1girl", 1)))
    assert not spec.notes
    red, blue = sorted(map(word_keys, owned(spec)), key=lambda words: "blue" in words)
    assert sorted(blue) == ["1girl", "blue", "hair", "hat", "scarf", "smile", "smile"]
    assert not {"smile", "hat"} & {*red}


@pytest.mark.parametrize(
    "changed",
    [
        "1girl, solo, long hair, blue eyes, red hair, wavy, smile",
        "1girl, red hair, wavy, blue eyes, long hair",
        "1girl, smile, wavy, short hair, red hair, long hair",
    ],
)
def test_an_attribute_stays_on_its_tag_among_tags_with_the_same_noun(changed):
    prompt = "1girl, long hair, red hair, blue eyes, wavy"
    spec = apply_edits(read(changed), click(prompt, "attach", "wavy", ("hair", 1)))
    assert not spec.notes
    (hair,) = (entity for entity, words in spec.attributes if spec.text(words) == "wavy")
    assert changed[: hair.end].endswith("red hair")


@pytest.mark.parametrize(
    ("edits", "prompt", "note"),
    [
        ("- coat: red\ndog: red", f"{COAT} and a red hat", "Skipped lines 1 and 2"),
        (
            "- coat: red\ndog: red",
            "a dog in a blue coat next to a red car",
            "Skipped lines 1 and 2",
        ),
        ("- forest", "a bear next to a green forest ranger", "Skipped line 1"),
    ],
)
def test_edits_stored_by_the_first_release_do_not_half_apply(edits, prompt, note):
    spec = apply_edits(read(prompt), edits)
    assert spec == read(prompt)
    assert [text[: len(note)] for text in spec.notes] == [note]


@pytest.mark.parametrize(
    ("edits", "prompt", "cure"),
    [
        ("car: red", "a green car and a red truck", "- truck: red"),
        ("hat: black", "a man with a white hat and a black horse", "- horse: black"),
    ],
)
def test_a_typed_line_that_takes_another_things_word_is_named(edits, prompt, cure):
    (note,) = apply_edits(read(prompt), edits).notes
    assert note.startswith("Check line 1")
    assert f"`{cure}`" in note
    assert not apply_edits(read(prompt), f"{edits}\n{cure}").notes


def test_a_skipped_correction_returns_with_its_words_and_others_move_on():
    edits = click(PAIR, "place", "man", value="left", edits=click(PAIR, "give", "dusk", "man"))
    other = PAIR.replace("dusk", "noon")
    edits = click(other, "scene", "red", edits=edits)
    assert edits.splitlines() == [
        f"[for] {PAIR}",
        "  [subject] man: dusk",
        f"[for] {other}",
        "  [place] man: left",
        "  - [subject] woman: red",
    ]
    assert owned(apply_edits(read(PAIR), edits))[1].endswith("dusk")


def test_giving_words_moves_parts_and_drops_the_bindings_that_it_tears():
    spec = apply_edits(read(PAIR), click(PAIR, "give", "red dress", "man"))
    assert [sorted(map(spec.text, s.parts)) for s in spec.subjects] == [[], ["dress", "suit"]]
    assert "dress: red" in looks(spec)
    assert "> dress" in to_text(read(PAIR))
    assert "> dress" not in to_text(spec)
    edits = click(PAIR, "give", "red", "man")
    assert looks(apply_edits(read(PAIR), edits)) == {"suit: blue"}
    assert click(PAIR, "give", "red", "woman", edits=edits) == ""


@pytest.mark.parametrize(
    ("prompt", "first", "second"),
    [
        ("eine Frau mit rotem Hut und ein Mann mit dem Stock", "Frau mit rotem Hut", "ein Mann"),
        ("赤い帽子の猫と青い服の犬", "赤い帽子の猫", "青い服の犬"),
        ("แมวสีแดงกับหมาสีฟ้า", "แมวสีแดง", "หมาสีฟ้า"),
        ("लाल बिल्ली और नीला कुत्ता", "लाल बिल्ली", "नीला कुत्ता"),
        ("قطة حمراء مع كلب أزرق", "قطة حمراء", "كلب أزرق"),
    ],
)
def test_subjects_can_be_made_in_any_language(prompt, first, second):
    edits = click(prompt, "subject", second, edits=click(prompt, "subject", first))
    for text in (prompt, f"8k, {prompt}"):
        assert owned(apply_edits(Spec(text), edits)) == [first, second]


def test_places_replace_each_other_and_leave_one_line():
    edits = ""
    for value in ("left", Box(0, 0, 50, 50), Box(10, 0, 60, 50)):
        edits = click(PAIR, "place", "man", value=value, edits=edits)
    assert edits == f"[for] {PAIR}\n  [box] man: 10, 0, 60, 50"
    assert click(PAIR, "place", "man", edits=edits) == ""
    typed = click(PAIR, "place", "man", value="top", edits="[box] man: 0, 0, 9, 9")
    man = apply_edits(read(PAIR), typed).subjects[1]
    assert (man.place, man.box) == ("top", None)


def test_a_selected_noun_removes_its_subject_and_cannot_start_another():
    assert len(apply_edits(read(PAIR), click(PAIR, "scene", "man")).subjects) == 1
    with pytest.raises(BindingError, match='"man" is a subject already'):
        click(PAIR, "subject", "a man")


def test_a_word_may_have_several_relations_and_entities():
    prompt = "a red cat chasing a dog and a bird. The bird is small"
    edits = click(prompt, "share", "red", "dog", edits="- cat > chasing > bird")
    edits = click(prompt, "link", "chasing", "dog", "bird", edits=edits)
    edits = click(prompt, "share", "red", ("bird", 1), edits=edits)
    spec = apply_edits(read(prompt), edits)
    assert looks(spec) >= {"cat: red", "dog: red", "bird: red"}
    assert max(e for e, a in spec.attributes if spec.text(a) == "red").start == prompt.rindex(
        "bird"
    )
    assert len(spec.relations) == 2
    text = to_text(
        apply_edits(read(prompt), click(prompt, "remove", "chasing", "cat", "dog", edits=edits))
    )
    assert "cat > chasing > dog" not in text
    assert "dog > chasing > bird" in text


PEOPLE = "woman man girl boy knight witch".split()
COLOURS = "red blue green".split()
THINGS = "hat coat scarf dress boots".split()


class Scene:
    """A prompt whose words keep their identity while it is rewritten. Words repeat often."""

    def __init__(self, rng, as_tags):
        self.rng, self.as_tags, self.ids = rng, as_tags, count()
        self.cast = []  # per character: its noun's phrase, then those of its things
        for _ in range(2):
            self.add_character()

    def word(self, choices):
        return self.rng.choice(choices), next(self.ids)

    def thing(self):
        return [self.word(COLOURS), self.word(THINGS)]

    def add_character(self):
        free = sorted({*PEOPLE} - {who[0][-1][0] for who in self.cast})
        who = [[self.word(free)], *(self.thing() for _ in range(self.rng.randint(1, 3)))]
        self.cast.insert(self.rng.randint(0, len(self.cast)), who)

    def change(self):
        rng, who = self.rng, self.rng.choice(self.cast)
        at, kind = rng.randrange(1, len(who)), rng.randrange(9)
        if kind == 0:
            who.insert(rng.randint(1, len(who)), self.thing())
        elif kind == 1 and len(who) > 2:
            del who[at]
        elif kind == 2:
            who[at][0] = self.word(COLOURS)
        elif kind == 3:  # its colour now describes another thing
            who[at] = [(who[at][0][0], next(self.ids)), self.word(THINGS)]
        elif kind == 4:
            who[1:] = rng.sample(who[1:], len(who) - 1)
        elif kind == 5:
            self.cast.reverse()
        elif kind == 6:
            self.add_character()
        elif kind == 7 and len(self.cast) > 1:
            self.cast.remove(who)
        else:
            rng.choice(who).insert(-1, self.word(["long", "old"]))

    def text(self):
        def spelt(who):
            noun, *things = (" ".join(word for word, _ in phrase) for phrase in who)
            if self.as_tags:
                return ", ".join([noun, *things])
            return f"a {noun} with a {' and a '.join(things)}"

        return (" BREAK " if self.as_tags else ", and ").join(map(spelt, self.cast))

    def words(self):
        """By number in the prompt: a word's identity, and its (text, noun, character)."""
        ours = [(i, (w, p[-1][0], who[0][-1][0])) for who in self.cast for p in who for w, i in p]
        keys = enumerate(word_keys(self.text()))
        return dict(
            zip((at for at, k in keys if k not in ("a", "with", "and", "break")), ours, strict=True)
        )


def trial(seed, as_tags):
    """Whether a correction was kept through some changes, or None if its words went."""
    rng = Random(seed)
    scene = Scene(rng, as_tags)
    before, base = scene.words(), read(scene.text())
    word = rng.choice([at for at, (_, (text, *_)) in before.items() if text not in PEOPLE])
    noun = rng.choice([at for at, (_, (text, *_)) in before.items() if text in PEOPLE])
    verb = rng.choice(["attach", "share", "give", "remove", "scene"])
    places = [(word, word + 1), (noun, noun + 1)][: 1 + (verb not in ("remove", "scene"))]
    try:
        edits = act(base, "", verb, places)
    except BindingError:  # the reader took that noun for no subject
        return None
    meant = outcome(Locator(base), edits).applied
    for _ in range(rng.randint(1, 3)):
        scene.change()
    after, now = scene.words(), read(scene.text())
    spec, applied, skipped = outcome(Locator(now), edits)
    assert len(applied) + len(skipped) == len(meant)
    assert bool(skipped) == any(note.startswith("Skipped") for note in spec.notes)
    assert applied or spec == now
    assert verb != "attach" or not (applied and skipped)

    def named(spec, words, places):
        return [
            words[at]
            for (span,) in places
            for at in sorted(WordIndex(spec.prompt).numbers([span]))
            if at in words
        ]

    for statement, places in applied:
        was = named(base, before, next(p for s, p in meant if s == statement))
        for (_, old), (_, new) in zip(was, named(now, after, places), strict=True):
            # No text tells a tag that was moved from one that was deleted and typed again.
            alone = all(
                [what[:2] for _, what in w.values()].count(old[:2]) == 1 for w in (before, after)
            )
            assert old == new or (as_tags and alone and old[:2] == new[:2]), (edits, now.prompt)
    stayed = {i for _, places in meant for i, _ in named(base, before, places)} <= {
        i for i, _ in after.values()
    }
    return not skipped if meant and stayed else None


@settings(max_examples=120)
@example(184704, False)
@given(st.integers(0, 10**6), st.booleans())
def test_no_change_to_a_prompt_moves_a_correction_onto_other_words_unannounced(seed, as_tags):
    trial(seed, as_tags)


def test_most_corrections_whose_words_stay_are_kept():
    kept = [result for seed in range(60) if (result := trial(seed, seed % 2)) is not None]
    assert len(kept) > 25
    assert sum(kept) > 0.75 * len(kept)
