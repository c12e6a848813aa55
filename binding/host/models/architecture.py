"""What the rest of the pack knows about a network: where it attends to the text."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import BindingError
from ...guidance.maps import Layout, split_heads
from ..types import Options

_TERM = re.compile(r"(?:([a-z]+)[ .]*)?(?:(\d{1,9})(?:\.(\d{1,9})| *- *(\d{1,9}) *(%)?)?)?")

Projection = Literal["to_k", "to_v"]


@dataclass(frozen=True, eq=False)
class Site:
    """One attention between the picture and the text."""

    stage: str
    index: int  # of its block in the stage
    depth: int  # inside that block
    module: Any  # the first attention that it computes, after any prelude, is the site's
    named_only: bool = False  # "all", numbers and percentages pass over it

    @property
    def block(self) -> str:
        return f"{self.stage}.{self.index}"

    def project(self, text: Tensor, layer: Projection, width: int) -> Tensor:
        """The keys or values (B, H, T, width) that a cross-attention makes of text (B, T, C)."""
        return split_heads(getattr(self.module, layer)(text), width)


class Block(NamedTuple):
    """A module that a gradient pass can run twice to save memory."""

    module: nn.Module
    density: float  # its image tokens per latent position


class Inputs(NamedTuple):
    """The sizes of one model call."""

    batch: int
    size: tuple[int, int]  # the latent's height and width
    tokens: int
    c: Mapping[str, Any]  # the model's other arguments


class Architecture:
    """One kind of network. A subclass fills `sites`, in the order in which they run."""

    is_cross: ClassVar[bool]  # the image attends to the text in a layer of its own
    takes_other_text = False  # its sites can make keys and values of any `context`
    patches_values: ClassVar[bool] = False  # the host's attn2_patch changes what its values read
    sites: list[Site]
    default_layers: str  # where words are usually best located

    def __init__(self, network: Any) -> None:
        self.network = network

    @staticmethod
    def fits(network: nn.Module) -> bool:
        raise NotImplementedError

    @cached_property
    def chosen_kernels(self) -> list[tuple[nn.Module, Callable[..., Tensor]]]:
        """The modules for which a checkpoint or a LoRA names an attention. It must be loaded."""
        choices = ((m, m._modules.get("comfy_attention")) for m in self.network.modules())
        return [(module, one.function) for module, one in choices if one and one.function]

    def tokens(self, c: Mapping[str, Any]) -> int:
        """The length of the text that the sites attend to, in a call with these arguments."""
        return int(c["c_crossattn"].shape[1])

    def context(self, text: Tensor, extra: Mapping[str, Any]) -> Tensor:
        """What the sites read of an encoded text and its dict. The model must be loaded."""
        return text

    def layout(self, inputs: Inputs, options: Options) -> Layout:
        """That of the site which is attending with these transformer options."""
        raise NotImplementedError

    def is_prelude(self, inputs: Inputs, keys: Tensor) -> bool:
        """Whether a site computes this attention before the one with the picture in it."""
        return False

    def blocks(self) -> Iterator[Block]:
        """In the order in which they run."""
        raise NotImplementedError

    def replaced(self, site: Site, options: Options) -> Any:
        """Another pack's function in place of the site's attention, or None."""
        return None

    def replace(self, site: Site, options: Options, function: Any) -> None:
        """Put a function where `replaced` found one."""
        raise NotImplementedError

    def choose(self, choice: str) -> list[Site]:
        """The sites that a choice such as "input.7-8, middle" or "20-50%" names, term by term."""
        usual = block_names(site for site in self.sites if not site.named_only)
        percent = {name: 100 * (place + 0.5) / len(usual) for place, name in enumerate(usual)}
        chosen: set[Site] = set()
        for term in map(str.strip, choice.lower().strip(", ").split(",")):
            found = {s for s in self.sites if _names(term, s, percent.get(s.block, -1))}
            if not found:
                raise BindingError(
                    f'The layer choice "{term}" matches no attention layer of this model. Leave '
                    f"`layers` empty for the default, or choose from: "
                    f"{', '.join(block_names(self.sites))}."
                )
            chosen |= found
        return [site for site in self.sites if site in chosen]


def row_for[Row](network: nn.Module, table: Mapping[str, Row]) -> Row | None:
    """By the network's class in comfy.ldm, or one that it derives from.

    Classes are named, since older hosts do not have them all.
    """
    names = (f"{kind.__module__}.{kind.__name__}" for kind in type(network).__mro__)
    keys = (name.removeprefix("comfy.ldm.") for name in names)
    return next((table[key] for key in keys if key in table), None)


def compute_dtype(model: Any) -> torch.dtype:
    """What a host model calculates in, however its weights are stored."""
    return model.manual_cast_dtype or model.get_dtype()


def block_names(sites: Iterable[Site]) -> list[str]:
    return list(dict.fromkeys(site.block for site in sites))


def _names(term: str, site: Site, percent: float) -> bool:
    match = _TERM.fullmatch(term)
    if not term or not match:
        return False
    stage, first, depth, last, in_percent = match.groups()
    at = percent if in_percent else site.index
    return (
        (stage == site.stage or (stage in ("all", None) and not site.named_only))
        and (first is None or int(first) <= at <= int(last or first))
        and (depth is None or int(depth) == site.depth)
    )
