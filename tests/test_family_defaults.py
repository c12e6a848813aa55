"""The layers and biases that a family's record gives a model."""

import pytest
import torch
from semantic_binding.binding.host.models import architecture_of
from semantic_binding.binding.host.models.families import FAMILIES as RECORDS
from semantic_binding.lab import random_models
from tiny import TINY


@pytest.mark.parametrize(
    ("name", "changes", "layers", "gains"),
    [
        ("Flux", {"depth": 19, "depth_single_blocks": 38}, "block.15-18", (1, 5)),
        ("Flux2", {"depth": 5, "depth_single_blocks": 20}, "single.6", (1, 3)),
        ("Flux2", {"depth": 8, "depth_single_blocks": 24}, "single.3", (1, 3)),
        ("Flux2", {"depth": 8, "depth_single_blocks": 48}, "block.5-7", (1, 4)),
        ("ZImage", {"n_layers": 30}, "block.18", (2, 4)),
        ("QwenImage", {"num_layers": 60}, "block.30", (1, 5)),
        (
            "SDXL",
            {"transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10]},
            "output.0.3",
            (7, 5),
        ),
    ],
)
@torch.inference_mode()
def test_a_model_of_real_depth_gets_its_published_settings(name, changes, layers, gains):
    architecture = architecture_of(random_models.build(name, TINY[name][1] | changes))
    defaults = RECORDS[name].regions_for(architecture)
    assert (defaults.layers, (defaults.gains.own, defaults.gains.rival)) == (layers, gains)
    assert defaults.source


@pytest.mark.parametrize(
    ("family", "changes", "usual", "papers"),
    [
        (
            "SDXL",
            {"transformer_depth_output": [0, 0, 0, 1, 1, 1, 4, 4, 4]},
            "output.0.3",
            "output.0-1",
        ),
        ("SDXL", {}, "output.0-1", "output.0-1"),
        ("SD3", {"num_blocks": 24}, "block.5-9", "all"),
    ],
)
@torch.inference_mode()
def test_r_bind_reads_no_later_than_where_nouns_are_located_best(family, changes, usual, papers):
    architecture = architecture_of(random_models.build(family, TINY[family][1] | changes))
    for as_paper, expected in enumerate((usual, papers)):
        layers = RECORDS[family].layers_for(architecture, as_paper)
        assert architecture.choose(layers) == architecture.choose(expected)
