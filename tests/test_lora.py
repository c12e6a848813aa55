"""A subject's LoRA on every family's tiny model, against the stock LoRA loader."""

import pytest
import torch
from hosted import distance, stock
from loras import arguments, lora_for, with_stock_loader
from semantic_binding.binding.methods.subjects import Option
from tiny import TINY


@pytest.mark.parametrize("layout", ["kohya", "diffusers"])
@pytest.mark.parametrize("family", TINY)
def test_ones_are_the_stock_loader_and_zeros_are_no_lora(family, layout):
    # Anima runs its adapter before sampling.
    file = lora_for(family, layout, only=lambda name: "llm_adapter" not in name)
    ones, zeros = (
        stock(arguments(family, [Option("cube", file, 0.7, torch.full((9, 9), value))], steps=1))
        for value in (1.0, 0.0)
    )
    expected = stock(with_stock_loader(family, file, 0.7, steps=1))
    assert torch.equal(zeros, stock(arguments(family, [], steps=1)))
    assert distance(ones, expected) < min(1e-4, distance(zeros, expected) / 50)
