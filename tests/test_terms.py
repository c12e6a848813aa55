"""The presets' terms, on drawn maps of prompts as the reader reads them."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from semantic_binding.binding.extract import extract
from semantic_binding.binding.guidance.layouts import misfit
from semantic_binding.binding.guidance.objective import Objective
from semantic_binding.binding.guidance.presets import PRESETS
from semantic_binding.binding.host.text.conditioning import KEY, encode
from semantic_binding.binding.spec import apply_edits
from tiny import tiny_clip

SIDE = 16
COUPLE = "a woman with red hair wearing a green dress and a man wearing a blue suit"
TAGS = "1girl, red hair, green dress BREAK 1boy, blue suit"
LEFT, RIGHT = 0.25, 0.75


def blobs(*centres):
    at = (torch.arange(SIDE) + 0.5) / SIDE
    each = ((-((at[:, None] - y) ** 2 + (at - x) ** 2) / 0.02).exp() for y, x in centres)
    return sum(each, torch.full((SIDE, SIDE), 1e-3))


def objective(prompt, edits=""):
    with torch.inference_mode():
        conditioning = encode(tiny_clip("SD15"), apply_edits(extract(prompt), edits))
    targets = conditioning[0][1][KEY][0].targets
    return Objective(targets, PRESETS["balanced"].terms, {}, torch.device("cpu")), targets


def judged(prompt, drawn, edits=""):
    """Each term's loss, and whether there is a gradient. A word looks at all of its kind."""
    (loss, targets), attention = objective(prompt, edits), torch.full((1, SIDE, SIDE, 77), 1e-3)
    for words in (*targets.entities, *(words for _, words in targets.attributes)):
        for word in words:
            attention[0, :, :, [*word.positions]] = blobs(*drawn.get(word.text, ()))[..., None]
    total, parts = loss(attention.requires_grad_())
    named = {term.name: part for term, part in zip(loss.terms, parts[0].tolist(), strict=True)}
    return named, bool(torch.autograd.grad(total, attention)[0].any())


def aims(prompt, edits=""):
    return {term.name: term.aims for term in objective(prompt, edits)[0].terms}


def couple(woman="woman", man="man", **changes):
    drawn = {woman: [(0.25, LEFT)], man: [(0.25, RIGHT)]}
    drawn |= {"hair": [(0.15, LEFT)], "dress": [(0.65, LEFT)], "suit": [(0.65, RIGHT)]} | changes
    return {"red": drawn["hair"], "green": drawn["dress"], "blue": drawn["suit"]} | drawn


@pytest.mark.parametrize(("prompt", "nouns"), [(COUPLE, ()), (TAGS, ("1girl", "1boy"))])
@pytest.mark.parametrize(
    ("fault", "term"),
    [
        ({"dress": [(0.65, RIGHT)], "suit": [(0.65, LEFT)]}, "part"),
        ({"green": [(0.65, RIGHT)], "blue": [(0.65, LEFT)]}, "attribute"),
        ({"dress": [(0.65, 0.5)]}, "part"),
        ({"hair": [(0.15, RIGHT)]}, "part"),
        ({"hair": [(0.15, LEFT), (0.15, RIGHT)]}, "part"),
    ],
    ids=["swapped clothes", "swapped colours", "dress beside her", "his hair", "hair on two heads"],
)
def test_the_right_picture_holds_and_beats_a_wrong_one(prompt, nouns, fault, term):
    right, moves = judged(prompt, couple(*nouns))
    assert (sum(right.values()), moves) == (0, False)
    wrong, moves = judged(prompt, couple(*nouns, **fault))
    assert wrong[term] > 0
    assert moves


def test_two_subjects_with_the_same_garment_are_told_by_its_colours():
    prompt = "a cat wearing a red hat and a dog wearing a blue hat"
    hats = [(0.2, LEFT), (0.2, RIGHT)]
    drawn = {"cat": [(0.4, LEFT)], "dog": [(0.4, RIGHT)], "hat": hats}
    assert not judged(prompt, drawn | {"red": hats[:1], "blue": hats[1:]})[1]
    assert judged(prompt, drawn | {"red": hats[1:], "blue": hats[:1]})[0]["part"] > 0


@pytest.mark.parametrize("dog", ["dog", "red dog"], ids=["lone", "shared"])
def test_a_lone_or_shared_attribute_can_hold(dog):
    prompt, drawn = f"a red cat and a {dog}", {"cat": [(0.5, LEFT)], "dog": [(0.5, RIGHT)]}
    red = drawn["cat"] + drawn["dog"] * (dog != "dog")
    assert not judged(prompt, drawn | {"red": red})[1]
    assert judged(prompt, drawn | {"red": drawn["dog"]})[0]["attribute"] > 0


def test_the_direction_is_signed_and_a_second_copy_is_a_fault():
    left, right = [(0.5, LEFT)], [(0.5, RIGHT)]
    assert not judged("a cat left of a dog", {"cat": left, "dog": right})[1]
    wrong, _ = judged("a cat left of a dog", {"cat": right, "dog": left})
    assert wrong["direction"] == pytest.approx(10 * (0.25 + 0.5), rel=0.02)
    assert judged("a cat above a dog", {"cat": left, "dog": right})[0]["direction"] > 0
    near = {"cat": [(0.5, 0.4)], "dog": [(0.5, 0.6)]}
    assert judged("a cat and a dog", near)[1]
    assert not judged("a cat and a dog", near, "[box] cat: 30, 0, 50, 100")[1]
    twice = {"cat": [(0.2, LEFT), (0.8, LEFT)], "dog": right}
    assert judged("a cat and a dog", twice)[0]["focus"] > 0


def test_subjects_that_touch_are_drawn_together_and_never_apart():
    prompt = "a woman riding a horse"
    assert not judged(prompt, {"woman": [(0.4, 0.5)], "horse": [(0.55, 0.5)]})[1]
    assert judged(prompt, {"woman": [(0.4, LEFT)], "horse": [(0.55, RIGHT)]})[0]["relation"] > 0


@pytest.mark.parametrize(
    "prompt",
    [
        "a woman with long red hair in a blue dress, in a green forest",
        "a misty green forest under a blue sky",
        "a cat wearing a red hat and a cat wearing a blue hat",
        "a police woman in a blue coat and a woman in a red coat",
        "two women, one in a red dress and the other in a blue suit",
        "twenty red apples",
    ],
)
def test_scene_words_single_subjects_and_twins_are_left_alone(prompt):
    assert not aims(prompt)


def test_what_is_aimed_at():
    assert aims("three red apples") == {"count": ["3 apples"]}
    assert "direction" not in aims("a cat left of a dog", "[place] cat: right")
    assert "relation" not in aims("a man riding next to a woman")
    assert aims("cats and a dog")["focus"] == ["one dog"]
    assert "forest" not in str(aims(f"{COUPLE}, in a green forest"))
    in_forest = aims(
        "a woman with long red hair in a blue dress, in a green forest", "forest: green"
    )
    assert in_forest["focus"] == ["one woman"]
    assert "forest: green" in in_forest["attribute"]
    by_hand = aims("ein roter Würfel neben einer blauen Kugel", "Würfel: roter\nKugel: blauen")
    assert {"Würfel: roter", "Kugel: blauen"} <= {*by_hand["attribute"]}


_WORDS = "a two red blue cat dogs woman hat hair wearing riding left of on and , BREAK".split()


@given(st.lists(st.sampled_from(_WORDS), min_size=1, max_size=16), st.integers(1, 20))
@settings(max_examples=40)
def test_any_prompt_and_grid_give_a_finite_loss_and_gradient(words, side):
    loss, _ = objective(f"a tall horse and a ball, {' '.join(words)}", "horse: tall\nball")
    assume(loss.terms)
    attention = torch.rand(2, side, 3, 77, generator=torch.manual_seed(side)) ** 40
    total, parts = loss(attention.requires_grad_())
    assert (parts >= 0).all()
    assert torch.autograd.grad(total.sum(), attention)[0].isfinite().all()


@given(st.integers(1, 4), st.permutations([(y, x) for y in (0.25, 0.75) for x in (LEFT, RIGHT)]))
def test_a_map_fits_its_own_count_best(count, places):
    maps = blobs(*places[:count])[None]
    misfits = [float(misfit(maps, asked)) for asked in range(1, 7)]
    assert misfits.index(min(misfits)) + 1 == count


@pytest.mark.parametrize(
    ("words", "is_several"),
    [("crows", True), ("a flock of crows", True), ("a herd of goats", True), ("a shepherd", False)],
)
def test_several_are_not_drawn_to_one_place(words, is_several):
    targets = objective(f"{words} and a scarecrow")[1]
    assert targets.counts == ({0: None} if is_several else {})
