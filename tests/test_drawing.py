"""The heatmaps, their scores and the loss plot."""

import pytest
import torch
from PIL import ImageFont
from semantic_binding.binding.guidance.scores import Reading, read_bindings
from semantic_binding.binding.guidance.targets import Targets, Word
from semantic_binding.nodes.drawing import font, wrapped
from semantic_binding.nodes.heatmaps import contact_sheets
from semantic_binding.nodes.plot import plot_losses


def test_entities_get_no_score_and_twins_are_told_apart():
    words = [(Word(text, (at,)),) for at, text in enumerate("hair hair cat cat red blue".split())]
    targets = Targets(tuple(words[:4]), ((0, words[4]), (1, words[5])))
    readings = read_bindings(torch.rand(4, 4, 6, generator=torch.manual_seed(0)), targets)
    assert [r.label for r in readings[:4]] == ["red hair", "blue hair", "cat 1", "cat 2"]
    assert [r.score is None for r in readings] == [True] * 4 + [False] * 2


@pytest.mark.parametrize("text", ["a woman > standing to the left of > an old man", "w" * 60])
def test_a_label_is_wrapped_and_not_cut(text):
    lines = wrapped(text, font(16), 256)
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert max(map(font(16).getlength, lines)) <= 256
    short, long = (contact_sheets([[Reading(t, torch.eye(4))]], None, 1) for t in ("a", text))
    assert long.shape[1] > short.shape[1]


def test_a_label_has_no_missing_glyph():
    assert wrapped("café 猫", ImageFont.load_default(16), 256) == ["cafe ?"]
    assert wrapped("cafe\u0301", font(16), 256) in (["café"], ["cafe"])


def test_the_plot_has_a_panel_only_for_losses_that_had_work():
    busy = [(0, {"focus": -1.0}), (0, {"focus": -2.0}), (1, {"focus": -2.5})]
    idle = [(step, row | {"relation": 0.0, "count": float("nan")}) for step, row in busy]
    assert torch.equal(plot_losses(busy), plot_losses(idle))
    assert plot_losses(busy[:1]).shape == plot_losses(busy).shape
    assert plot_losses([]).shape[1] < 100
