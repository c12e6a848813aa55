"""One record per model family. docs/models.md says where each default comes from."""

from dataclasses import dataclass
from typing import Any

from ..errors import BindingError
from ..guidance.step import Step, StepRule
from .layers import Attention

# A loader registers a family by putting the record's fields, as a dict, in its model's options.
OPTION = "semantic_binding_family"


@dataclass(frozen=True)
class Family:
    name: str
    attention: Attention
    layers: str
    step: float = 1.0
    step_rule: StepRule = "length"
    window: float = 0.5
    paper_layers: str | None = None  # where the `paper` preset reads other layers

    @property
    def default_step(self) -> Step:
        return Step(self.step_rule, self.step)


_QUARTER_SIZE = "input.7-8, output.3-5"

# By the name of the host's model configuration class.
FAMILIES = {
    "SD15": Family("SD1.5", "cross", _QUARTER_SIZE, 6.0, "gradient"),
    "SD20": Family("SD2", "cross", _QUARTER_SIZE),
    "SDXL": Family("SDXL", "cross", "output.0-1", window=0.3),
    "SD3": Family("SD3", "joint", "21-54%", 8.0, "gradient", paper_layers="all"),
}


def family_of(patcher: Any) -> Family:
    if OPTION in patcher.model_options:
        return Family(**patcher.model_options[OPTION])
    architecture = type(patcher.model.model_config).__name__
    if architecture not in FAMILIES:
        known = ", ".join(family.name for family in FAMILIES.values())
        raise BindingError(
            f"R-Bind does not support the {architecture} architecture. Load a model of one of "
            f"these families: {known}. Or sample this one with the stock KSampler."
        )
    return FAMILIES[architecture]
