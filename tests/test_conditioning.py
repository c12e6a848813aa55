"""Bindings after the host's conditioning nodes: right, skipped or refused, never stale."""

import nodes
import pytest
import torch
from hosted import (
    PROMPT,
    bound,
    distance,
    during_sampling,
    gradients,
    guided,
    inputs,
    latent,
    plain,
    positive_targets,
    stock,
)
from semantic_binding.binding.errors import BindingError
from tiny import tiny_clip, tiny_model

OTHER = ("a green hat", "hat: green")


@pytest.fixture
def clip():
    return tiny_clip("SD15")


def entity_positions(conditioning):
    model = tiny_model("SD15")
    found = during_sampling(model, conditioning, latent(model), lambda g, _: positive_targets(g))
    return [[entity[0].positions for entity in targets.entities] for _, targets in found]


def area(conditioning, width=64, x=64):
    return nodes.ConditioningSetArea().append(conditioning, width, 128, x, 0, 1.0)[0]


def test_combine_guides_each_bound_part(clip):
    combined = bound(clip) + plain(clip, "a forest") + bound(clip, *OTHER)
    assert combined[:1] == nodes.ConditioningCombine().combine(combined[:1], [])[0]
    assert entity_positions(combined) == [[(3,), (9,)], [(3,)]]
    samples, report = guided(inputs(positive=combined))
    assert "cube: red" in report
    assert "hat: green" in report
    assert "Part of the positive conditioning has no bindings" in report
    one_part = bound(clip) + plain(clip, "a forest") + plain(clip, OTHER[0])
    assert not torch.equal(samples, guided(inputs(positive=one_part))[0])


def test_concat_uses_the_prefix_and_says_so(clip):
    (joined,) = nodes.ConditioningConcat().concat(bound(clip), bound(clip, *OTHER))
    assert entity_positions(joined) == [[(3,), (9,)]]
    assert "Part of the positive conditioning has no bindings" in guided(inputs(positive=joined))[1]


def test_annotating_a_concat_binds_both_parts(clip):
    (joined,) = nodes.ConditioningConcat().concat(bound(clip), plain(clip, OTHER[0]))
    both = bound(clip, *OTHER, conditioning=joined)
    assert entity_positions(both) == [[(3,), (9,), (80,)]]
    report = guided(inputs(positive=both))[1]
    assert "hat: green" in report
    assert "no bindings" not in report


def test_concat_onto_plain_has_no_bindings(clip):
    (joined,) = nodes.ConditioningConcat().concat(plain(clip, "a forest"), bound(clip))
    with pytest.raises(BindingError, match=r"no bindings.*Bind Prompt"):
        guided(inputs(positive=joined))


@pytest.mark.parametrize("strength", [0.0, 0.5, 0.99])
def test_average_is_refused_by_name(clip, strength):
    (mixed,) = nodes.ConditioningAverage().addWeighted(
        bound(clip), plain(clip, "a forest"), strength
    )
    with pytest.raises(BindingError, match="ConditioningAverage"):
        guided(inputs(positive=mixed))


def test_an_average_that_changes_nothing_is_guided(clip):
    (same,) = nodes.ConditioningAverage().addWeighted(bound(clip), plain(clip, "a forest"), 1.0)
    assert torch.equal(guided(inputs(positive=same))[0], guided(inputs())[0])


def test_zero_out_is_skipped(clip):
    arguments = inputs(positive=nodes.ConditioningZeroOut().zero_out(bound(clip))[0])
    samples, report = guided(arguments)
    assert torch.equal(samples, stock(arguments))
    assert "zeroed out" in report


def test_an_area_is_guided_as_a_picture_of_its_own(clip):
    model = tiny_model("SD15")
    x = latent(model)
    ((gradient, _),) = gradients(model, area(bound(clip)), [x])
    ((expected, _),) = gradients(model, bound(clip), [x[..., 8:]])
    assert not gradient[..., :8].any()
    assert distance(gradient[..., 8:], expected) < 1e-5


@pytest.mark.parametrize("shape", [lambda c: c, area])
def test_a_negative_is_never_guided(clip, shape):
    with_bindings, without = shape(bound(clip, *OTHER)), shape(plain(clip, OTHER[0]))
    samples, report = guided(inputs(negative=plain(clip) + with_bindings))
    assert torch.equal(samples, guided(inputs(negative=plain(clip) + without))[0])
    assert "hat" not in report
    with pytest.raises(BindingError, match="no bindings"):
        guided(inputs(positive=plain(clip, PROMPT), negative=with_bindings))


def test_a_positives_area_copied_to_the_negative_is_guided_once(clip):
    assert entity_positions(plain(clip) + area(bound(clip))) == [[(3,), (9,)]]


def test_a_time_range_outside_the_window_is_reported(clip):
    (late,) = nodes.ConditioningSetTimestepRange().set_range(bound(clip), 0.6, 1.0)
    arguments = inputs(positive=plain(clip) + late)
    samples, report = guided(arguments)
    assert torch.equal(samples, stock(arguments))
    assert report.startswith("No updates")
    assert "Check its time range" in report
