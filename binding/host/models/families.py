"""Defaults that are known for a family of models. docs/models.md lists them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ...errors import BindingError
from ...guidance.regions import Gains
from ...guidance.step import COMMON_STEP, Step, StepRule
from ..types import Patcher
from .architecture import Architecture


@dataclass(frozen=True)
class RegionDefaults:
    layers: str = ""  # where nouns are located best
    gains: Gains = field(default_factory=Gains)
    source: str = ""  # who found these on real weights


@dataclass(frozen=True)
class Family:
    """A model with no record gets these defaults, and its architecture's layers."""

    name: str
    layers: str | None = None  # that R-Bind reads
    step: float = COMMON_STEP.size
    step_rule: StepRule = COMMON_STEP.rule
    window: float = 0.5
    paper_layers: str | None = None  # where the `paper` preset reads other layers
    pads_left: bool = False  # the model puts padding in front of the conditioning
    regions: RegionDefaults = field(default_factory=RegionDefaults)
    regions_by_sites: Mapping[int, RegionDefaults] = field(default_factory=dict)  # for variants

    def layers_for(self, architecture: Architecture, as_paper: bool = False) -> str:
        """R-Bind's. A slimmer member of the family, which lacks them, gets the next best."""
        choices = (self.layers, self.paper_layers)
        return _first_present(architecture, *choices[:: -1 if as_paper else 1])

    def regions_for(self, architecture: Architecture) -> RegionDefaults:
        defaults = self.regions_by_sites.get(len(architecture.sites), self.regions)
        return replace(defaults, layers=_first_present(architecture, defaults.layers))

    @property
    def default_step(self) -> Step:
        return Step(self.step_rule, self.step)


def _first_present(architecture: Architecture, *choices: str | None) -> str:
    for choice in filter(None, choices):
        with suppress(BindingError):
            architecture.choose(choice)
            return choice
    return architecture.default_layers


_FREEFUSE = "FreeFuse (yaoliliu/FreeFuse)"
_FLUX = Family("Flux.1", "all", window=0.25)
_DEEP = Family("", "21-54%", window=0.25)

# By the host's model configuration class, or one that it derives from.
FAMILIES = {
    "SD15": Family("SD1.5", None, 6.0, "gradient"),  # its default layers are the 16 x 16 maps
    "SD20": Family("SD2"),
    "SDXL": Family(
        "SDXL",
        "output.0.3",
        window=0.3,
        paper_layers="output.0-1",
        regions=RegionDefaults("output.0.3", Gains(7, 5, cfg=7), _FREEFUSE),
    ),
    "SD3": Family(
        "SD3",
        "21-42%",  # blocks 5 to 9 of 24
        8.0,
        "gradient",
        paper_layers="all",
        regions=RegionDefaults("block.8-11", source="EnMMDiT; Seg4Diff finds block 9"),
    ),
    "Flux": replace(
        _FLUX,
        regions=RegionDefaults("block.15-18", Gains(1, 5), f"ConceptAttention and {_FREEFUSE}"),
    ),
    "Flux2": replace(
        _FLUX,
        name="Flux.2",
        pads_left=True,
        regions=RegionDefaults("block.5-7", source="ConceptAttention"),
        regions_by_sites={  # Klein 4B and 9B
            25: RegionDefaults("single.6", Gains(1, 3), _FREEFUSE),
            32: RegionDefaults("single.3", Gains(1, 3), _FREEFUSE),
        },
    ),
    "Chroma": replace(_FLUX, name="Chroma"),
    "ZImage": replace(
        _DEEP, name="Z-Image", regions=RegionDefaults("block.18", Gains(2, 4), _FREEFUSE)
    ),
    "QwenImage": replace(
        _DEEP,
        name="Qwen-Image",
        regions=RegionDefaults("block.30", Gains(1, 5), "the fork melkeades/FreeFuse"),
    ),
    "Krea2": replace(
        _DEEP,
        name="Krea 2",
        regions=RegionDefaults("block.10", Gains(2, 4), "the fork Chroma01/FreeFuse"),
    ),
    "Anima": Family("Anima", regions=RegionDefaults("block.12", source="Chroma01/FreeFuse")),
    **{
        kind: Family(name)
        for kind, name in {
            "SDXLRefiner": "SDXL Refiner",
            "Lumina2": "Lumina 2",
            "LongCatImage": "LongCat",
            "Flux3": "Flux.3",
            "QwenImage21": "Qwen-Image 2.1",
            "MOSSImage": "MOSS-Image",
            "Ideogram4": "Ideogram 4",
            "PixelDiTT2I": "PixelDiT",
            "Omnigen2": "OmniGen2",
            "Boogu": "Boogu",
            "CosmosT2IPredict2": "Cosmos Predict2",
            "Kandinsky5": "Kandinsky 5",
        }.items()
    },
}


def family_of(patcher: Patcher) -> Family:
    names = [kind.__name__ for kind in type(patcher.model.model_config).__mro__]
    return next((FAMILIES[name] for name in names if name in FAMILIES), Family(names[0]))
