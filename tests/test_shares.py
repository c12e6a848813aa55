"""How the picture is shared out, on drawn maps."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from semantic_binding.binding.guidance.cast import Cast, Link, Member
from semantic_binding.binding.guidance.maps import Layout
from semantic_binding.binding.guidance.regions import Gains, Regions, noun_maps
from semantic_binding.binding.spec.model import Box

LEFT, RIGHT, ABOVE = (0, -1), (0, 1), (-1, 0)


def member(name, **more):
    return Member(name, (1,), (1, 2), **more)


def regions(*members, links=(), has_prior=True):
    return Regions(Cast(members, links).with_rest(), (12, 12), has_prior, "cpu")


def drawn(state):
    """Each position's owner, at three heights and three widths."""
    owners = state.shares[0].argmax(0)[1::4, 1::4]
    return " ".join("".join(map(str, row)) for row in owners.tolist())


def blobs(*cells):
    maps = torch.full((1, len(cells), 12, 12), 0.05)
    for number, (down, right) in enumerate(cells):
        maps[0, number, down : down + 2, right : right + 2] = 30
    return maps / maps.mean((2, 3), keepdim=True)


@pytest.mark.parametrize(
    ("members", "links", "expected"),
    [
        ([{}, {}], [], "001 001 001"),
        ([{}, {}, {}], [], "012 012 012"),
        ([{}, {}], [Link(0, 1, RIGHT)], "110 110 110"),
        ([{}, {}], [Link(1, 0, ABOVE)], "111 111 000"),
        ([{}, {}, {}], [Link(2, 0, LEFT), Link(1, 2, LEFT)], "120 120 120"),
        ([{"place": "right"}, {}], [Link(0, 1, LEFT)], "110 110 110"),
        ([{"place": "bottom"}, {"place": "top"}], [], "111 111 000"),
        ([{"place": "center"}, {"place": "right"}, {"place": "left"}], [], "201 201 201"),
        ([{"place": "left", "box": Box(70, 0, 100, 100)}, {"place": "right"}], [], "220 220 220"),
        ([{"box": Box(0, 0, 30, 30)}, {"box": Box(70, 70, 100, 100)}], [], "022 222 221"),
        ([{"place": "right"}], [], "110 110 110"),
        ([{"place": "center"}], [], "100 100 100"),
    ],
)
def test_a_box_wins_over_a_place_a_place_over_a_relation_and_that_over_order(
    members, links, expected
):
    found = regions(
        *(member(f"n{i}", **more) for i, more in enumerate(members)), links=tuple(links)
    )
    assert drawn(found.start()) == expected


def settled(found, maps):
    state = found.start()
    for _ in range(3):
        state = found.after(state, maps)
    return state


def test_clear_attention_wins_over_the_order_of_mention_but_not_over_a_place():
    swapped = blobs((5, 9), (5, 1))
    assert drawn(settled(regions(member("cat"), member("dog")), swapped)) == "110 110 110"
    placed = regions(member("cat", place="left"), member("dog"))
    assert drawn(settled(placed, swapped)) == "001 001 001"


def test_flat_maps_leave_the_prior():
    assert (
        drawn(settled(regions(member("cat"), member("dog")), torch.ones(1, 2, 12, 12)))
        == "001 001 001"
    )


def test_a_tall_figure_keeps_its_legs_beside_a_short_one():
    found = regions(member("man", has_parts=True), member("girl", has_parts=True))
    assert settled(found, blobs((1, 3), (6, 7))).shares[0, 0, 10, 3] > 0.9


def test_subjects_that_touch_follow_attention_alone_and_are_never_pushed():
    found = regions(member("cat"), member("dog"), links=(Link(0, 1, None),))
    assert not found.gains(found.start(), Gains(), 3).any()
    state = settled(found, blobs((1, 5), (9, 5)))
    assert drawn(state)[:3] + drawn(state)[-3:] == "000111"
    assert found.gains(state, Gains(), 3).max() == 0
    assert not found.blend(state.shares, 3).any()


def test_twins_in_a_picture_are_left_alone():
    found = regions(member("girl"), member("Girl"), has_prior=False)
    assert not found.gains(settled(found, blobs((5, 1), (5, 9))), Gains(), 3).any()


edges = st.lists(st.integers(0, 100), min_size=2, max_size=2, unique=True).map(sorted)
members = st.builds(
    member,
    st.sampled_from(["cat", "dog", "pig"]),
    place=st.sampled_from([None, "left", "right", "top", "bottom", "center"]),
    box=st.none() | st.builds(lambda x, y: Box(x[0], y[0], x[1], y[1]), edges, edges),
    has_parts=st.booleans(),
)


@given(st.lists(members, min_size=2, max_size=5), st.data(), st.booleans())
def test_any_cast_shares_out_the_whole_picture(cast, data, has_prior):
    index = st.integers(0, len(cast) - 1)
    links = data.draw(st.lists(st.builds(Link, index, index, st.sampled_from([None, LEFT, ABOVE]))))
    size = data.draw(st.tuples(st.integers(1, 200), st.integers(1, 200)))
    found = Regions(Cast(tuple(cast), tuple(links)).with_rest(), size, has_prior, "cpu")
    maps = (
        torch.rand(2, *found.start().shares.shape[1:], generator=torch.manual_seed(0)) ** 8 + 1e-9
    )
    shares = found.after(found.start(), maps).shares
    torch.testing.assert_close(shares.sum(1), torch.ones_like(shares[:, 0]))


def test_a_subject_with_no_noun_to_look_for_keeps_its_column_and_its_bias():
    found = regions(Member("one", (), (1,)), Member("other", (), (2,)))
    state = settled(found, blobs((5, 9), (5, 1)))
    assert drawn(state) == "001 001 001"
    assert (found.gains(state, Gains(), 1).amax((0, 2, 3)) > 0).all()


def test_an_object_gains_only_near_itself_and_a_figure_less_at_a_higher_cfg():
    found = regions(member("ball"), member("girl", has_parts=True))
    ball, girl = found.gains(settled(found, blobs((1, 1), (1, 9))), Gains(2, 4), 4)[0]
    assert ball[1, 1] > 1.5 > 0.1 > ball[10, 1] >= 0
    assert girl[1, 10] == pytest.approx(0.5, abs=0.01) == girl[10, 10]


@pytest.mark.parametrize("grid", [(3, 5), (64, 40), (1, 90)])
def test_a_nouns_map_shows_where_the_picture_attends_to_it(grid):
    """The picture's right part looks at the first noun, and its left part at the second."""
    layout, keys = Layout(grid, 3, 4, 4 + grid[0] * grid[1]), 4 * torch.eye(8)
    is_right = (torch.arange(grid[1]) > grid[1] / 2).expand(grid).flatten()
    q = torch.cat([keys[:4], keys[torch.where(is_right, 1, 2)]])[None, None]
    k = torch.cat([keys[:4], keys[7].expand(len(is_right), -1)])[None, None]
    (maps,) = noun_maps(q, k, None, layout, torch.eye(3)[1:])
    assert maps.shape[1] <= 22 >= maps.shape[2]
    assert maps[0, :, -1].min() > 1 > maps[0, :, 0].max()
    assert maps[1, :, 0].min() > 1 > maps[1, :, -1].max()
