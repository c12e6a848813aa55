"""What the rest of the pack knows about a network: where it attends to the text."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import nn

from ...errors import BindingError
from ...guidance.maps import Layout
from ..types import Options

_TERM = re.compile(r"(?:([a-z]+)[ .]*)?(?:(\d{1,9})(?:\.(\d{1,9})| *- *(\d{1,9}) *(%)?)?)?")

# Values kept for a backward pass, per token and channel of a block's input.
KEPT_BY_RESIDUAL, KEPT_BY_TRANSFORMER = 6, 30


@dataclass(frozen=True, eq=False)
class Site:
    """One attention between the picture and the text."""

    stage: str
    index: int  # of its block in the stage
    depth: int  # inside that block
    module: Any  # the first attention that this module computes is the site's
    named_only: bool = False  # "all", numbers and percentages pass over it

    @property
    def block(self) -> str:
        return f"{self.stage}.{self.index}"


class Block(NamedTuple):
    """A module that a gradient pass can run twice to save memory."""

    module: nn.Module
    density: float  # its image tokens per latent position
    text: int  # its text tokens, about
    width: int
    kept: int


class Inputs(NamedTuple):
    """The sizes of one model call."""

    batch: int
    size: tuple[int, int]  # the latent's height and width
    tokens: int
    has_references: bool


class Architecture:
    """One kind of network. A subclass fills `sites`, in the order in which they run."""

    is_cross: ClassVar[bool]  # the text is only read, as keys and values, and never updated
    sites: list[Site]
    default_layers: str  # where words are usually best located

    def __init__(self, network: Any) -> None:
        self.network = network

    @staticmethod
    def fits(network: nn.Module) -> bool:
        raise NotImplementedError

    def layout(self, inputs: Inputs, options: Options) -> Layout:
        """That of the site which is attending with these transformer options."""
        raise NotImplementedError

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
