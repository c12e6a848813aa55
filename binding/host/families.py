"""One record per model family. docs/models.md says where each default comes from."""

from dataclasses import dataclass
from typing import Any

from ..errors import BindingError
from ..guidance.step import Step, StepRule

# A loader registers a family by putting the record's fields, as a dict, in its model's options.
OPTION = "semantic_binding_family"


@dataclass(frozen=True)
class Family:
    name: str
    joint_blocks: str | None  # the network's list of them, text first. None for a UNet.
    layers: str
    step: float = 1.0
    step_rule: StepRule = "length"
    window: float = 0.5
    paper_layers: str | None = None  # where the `paper` preset reads other layers
    pads_left: bool = False  # the model puts padding in front of the conditioning

    @property
    def default_step(self) -> Step:
        return Step(self.step_rule, self.step)


_QUARTER_SIZE = "input.7-8, output.3-5"
_EARLY_MIDDLE = "21-54%"  # blocks 5 to 12 of 24
_FLUX = Family("Flux.1", "double_blocks", "all", window=0.25)

# By the name of the host's model configuration class.
FAMILIES = {
    "SD15": Family("SD1.5", None, _QUARTER_SIZE, 6.0, "gradient"),
    "SD20": Family("SD2", None, _QUARTER_SIZE),
    "SDXL": Family("SDXL", None, "output.0-1", window=0.3),
    "SD3": Family("SD3", "joint_blocks", _EARLY_MIDDLE, 8.0, "gradient", paper_layers="all"),
    "Flux": _FLUX,
    "FluxSchnell": _FLUX,
    "Flux2": Family("Flux.2", "double_blocks", "all", window=0.25, pads_left=True),
    "Chroma": Family("Chroma", "double_blocks", "all", window=0.25),
    "ZImage": Family("Z-Image", "layers", _EARLY_MIDDLE, window=0.25),
    "QwenImage": Family("Qwen-Image", "transformer_blocks", _EARLY_MIDDLE, window=0.25),
    "Krea2": Family("Krea 2", "blocks", _EARLY_MIDDLE, window=0.25),
}


def family_of(patcher: Any) -> Family:
    if OPTION in patcher.model_options:
        return Family(**patcher.model_options[OPTION])
    architecture = type(patcher.model.model_config).__name__
    if architecture not in FAMILIES:
        known = ", ".join(dict.fromkeys(family.name for family in FAMILIES.values()))
        raise BindingError(
            f"Semantic Binding does not support the {architecture} architecture. Load a model of "
            f"one of these families: {known}. Or sample this one with the stock KSampler alone."
        )
    return FAMILIES[architecture]
