import literal
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from semantic_binding.binding.guidance.bias import text_part, widened
from semantic_binding.binding.guidance.maps import Layout, additive, mean_map, text_weights
from semantic_binding.binding.guidance.objective import Objective
from semantic_binding.binding.guidance.paper import PAPER_TERMS
from semantic_binding.binding.guidance.presets import PRESETS, Settings, make_plan
from semantic_binding.binding.guidance.step import COMMON_STEP, MAX_LENGTH, Step
from semantic_binding.binding.guidance.targets import Relation, Targets, Word

TOKENS = 24
positions = st.sets(st.integers(0, TOKENS - 1), min_size=1, max_size=3).map(tuple)
words = st.lists(
    st.builds(Word, st.sampled_from(["red", "Red", "on", "of"]), positions), min_size=1, max_size=3
).map(tuple)


@st.composite
def targets(draw):
    entities = draw(st.lists(words, min_size=1, max_size=5))
    index = st.integers(0, len(entities) - 1)
    attributes = draw(st.dictionaries(index, words))
    relations = [
        r for r in draw(st.lists(st.tuples(index, words, index), max_size=5)) if r[0] != r[2]
    ]
    return Targets(
        tuple(entities), tuple(attributes.items()), tuple(Relation(*r) for r in relations)
    )


def losses(attention, targets):
    """The paper's three; 0 where a term has nothing to do."""
    objective = Objective(targets, PAPER_TERMS, {}, attention.device)
    found = dict(zip(map(type, objective.terms), objective(attention).parts.T, strict=True))
    return torch.stack(
        [found.get(term, attention.new_zeros(len(attention))) for term in PAPER_TERMS], 1
    )


@given(targets(), st.integers(1, 5), st.integers(2, 5), st.integers(0, 999), st.booleans())
def test_each_loss_equals_the_papers_equations(targets, h, w, seed, joint):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(2, h, w, TOKENS + 9 * joint, generator=generator, dtype=torch.float64)
    attention = logits.softmax(-1)[..., :TOKENS]  # joint rows do not sum to 1
    expected = torch.stack([literal.losses(image, targets) for image in attention])
    torch.testing.assert_close(losses(attention, targets), expected, rtol=1e-7, atol=1e-9)
    torch.testing.assert_close(
        losses(attention.float(), targets), expected.float(), rtol=1e-4, atol=1e-4
    )


@given(targets(), st.sampled_from([(1, 1), (3, 4)]))
def test_maps_with_zeros_give_finite_losses_and_gradients(targets, grid):
    attention = torch.zeros(1, *grid, TOKENS)
    attention[..., 0] = 1
    found = losses(attention.requires_grad_(), targets)
    assert found.isfinite().all()
    assert not torch.autograd.grad(found.sum(), attention)[0].isnan().any()


def joint_attention(q, k, v, mask, layout):
    width, mask, wide = q.shape[-1], additive(mask, q.dtype), widened(q, k, v, layout, None)
    out = torch.nn.functional.scaled_dot_product_attention(*wide, mask, scale=width**-0.5)
    added, share = text_part(mask, layout, None), out[:, :, layout.image, width]
    return out[..., :width], text_weights(q, k, added, layout, share)


@pytest.mark.parametrize("mask_shape", [None, (2, 1, 50), (50, 50), (2, 3, 50, 50)])
def test_joint_attention_and_its_gradient_equal_the_full_softmax(mask_shape):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 3, 50, 16, requires_grad=True) for _ in range(3))
    mask = None if mask_shape is None else torch.rand(mask_shape) > 0.5
    logits = q @ k.mT / 4
    if mask is not None:
        logits = logits.masked_fill(~(mask[:, None] if mask.ndim == 3 else mask), -torch.inf)
    weights = logits.softmax(-1)
    expected = (weights @ v, weights[:, :, 9:45, :7].mean(1))
    actual, probes = (
        joint_attention(q, k, v, mask, Layout((6, 6), 7, 9, 50)),
        [*map(torch.randn_like, expected)],
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(a, (q, k, v), probes) for a in (actual, expected))
    )


def test_joint_attention_never_allocates_the_full_matrix():
    q, k = (torch.randn(1, 1, 4096, 16, requires_grad=True) for _ in range(2))
    with torch.profiler.profile(profile_memory=True) as profile:
        joint_attention(q, k, k, None, Layout((56, 73), 8, 8, 4096))[1].square().sum().backward()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 4096**2


def test_maps_of_different_sizes_meet_on_the_coarsest_grid():
    fine = torch.arange(8.0).view(1, 8, 1)
    mean = mean_map({(2, 4): fine, (1, 2): torch.ones(1, 2, 1)}, 2)
    assert mean.flatten().tolist() == [(2.5 + 1) / 2, (4.5 + 1) / 2]


def test_step_rules():
    gradient = torch.tensor(
        [[3e-3, 4e-3], [0.0, 0.0], [torch.nan, 1.0], [torch.inf, 1.0], [30.0, 40.0]]
    )
    sigma, scale = torch.tensor(2.0), torch.tensor(5.0**-0.5)
    move, finite = Step("gradient", 6).move(gradient, torch.ones(5), sigma, scale)
    assert finite.tolist() == [True, True, False, False, True]
    torch.testing.assert_close(move[0], 6 * (1 + sigma**2) * gradient[0])
    assert not move[1:4].any()
    assert move[4].norm() == pytest.approx(MAX_LENGTH * 2)
    lengths = Step("length", 1.5).move(gradient, torch.ones(5), sigma, scale)[0].norm(dim=1)
    assert lengths.tolist() == pytest.approx([3, 0, 0, 0, 3])


@pytest.mark.parametrize("elements", [3 * 32 * 32, 16 * 128 * 128])
def test_a_percent_step_moves_each_element_as_far_at_any_size(elements):
    one = torch.tensor(1.0)
    move, _ = Step("percent", 2).move(torch.randn(1, elements), one[None], 3 * one, one)
    assert float(move.square().mean().sqrt()) == pytest.approx(0.02 * 3, rel=1e-3)


def test_a_presets_step_ends_soon_after_the_loss_is_0_and_a_users_does_not():
    gradient, loss, one = torch.ones(2, 100), torch.tensor([0.5, 1e3]), torch.tensor(1.0)

    def fall(strength=1, **settings):
        plan = make_plan(PRESETS["balanced"], strength, Settings(**settings), 1, None)
        return plan.step.move(gradient, loss, one, one)[0].sum(1).tolist()

    assert fall() == pytest.approx([0.75, COMMON_STEP.size])
    assert fall(0.1) == pytest.approx([0.075, COMMON_STEP.size / 10])
    assert fall(step=Step("length", 1)) == pytest.approx([10, 10])


@pytest.mark.parametrize(("window", "steps", "count"), [(0.5, 50, 25), (0.3, 10, 3), (0.3, 1, 1)])
def test_the_window_counts_steps(window, steps, count):
    plan = make_plan(PRESETS["paper"], 1, Settings(), window, Step("length", 1))
    assert list(plan.in_window([i / steps for i in range(steps)])) == list(range(count))


@given(st.lists(st.floats(0, 1), max_size=50), st.sampled_from(["fast", "balanced"]))
def test_a_preset_makes_no_more_updates_than_it_has_marks(levels, name):
    plan = make_plan(PRESETS[name], 1, Settings(), 1, None)
    assert 1 <= sum(plan.at_marks([0, *sorted(levels), 1]).values()) <= len(PRESETS[name].marks)
    assert len(plan.at_marks([step / 50 for step in range(51)])) == len(PRESETS[name].marks)
