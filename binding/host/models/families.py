"""Defaults that are known for a family of models. docs/models.md lists them."""

from dataclasses import dataclass

from ...guidance.step import Step, StepRule
from ..types import Patcher

# A loader registers a family by putting the record's fields, as a dict, in its model's options.
OPTION = "semantic_binding_family"


@dataclass(frozen=True)
class Family:
    """A model with no record gets these defaults, and its architecture's layers."""

    name: str
    layers: str | None = None  # that R-Bind reads
    step: float = 1.0
    step_rule: StepRule = "length"
    window: float = 0.5
    paper_layers: str | None = None  # where the `paper` preset reads other layers
    pads_left: bool = False  # the model puts padding in front of the conditioning

    @property
    def default_step(self) -> Step:
        return Step(self.step_rule, self.step)


_EARLY_MIDDLE = "21-54%"  # blocks 5 to 12 of 24

# By the host's model configuration class, or one that it derives from.
FAMILIES = {
    "SD15": Family("SD1.5", None, 6.0, "gradient"),
    "SD20": Family("SD2"),
    "SDXL": Family("SDXL", "output.0-1", window=0.3),
    "SD3": Family("SD3", _EARLY_MIDDLE, 8.0, "gradient", paper_layers="all"),
    "Flux": Family("Flux.1", "all", window=0.25),
    "Flux2": Family("Flux.2", "all", window=0.25, pads_left=True),
    "Chroma": Family("Chroma", "all", window=0.25),
    "ZImage": Family("Z-Image", _EARLY_MIDDLE, window=0.25),
    "QwenImage": Family("Qwen-Image", _EARLY_MIDDLE, window=0.25),
    "Krea2": Family("Krea 2", _EARLY_MIDDLE, window=0.25),
}


def family_of(patcher: Patcher) -> Family:
    if OPTION in patcher.model_options:
        return Family(**patcher.model_options[OPTION])
    names = [kind.__name__ for kind in type(patcher.model.model_config).__mro__]
    return next((FAMILIES[name] for name in names if name in FAMILIES), Family(names[0]))
