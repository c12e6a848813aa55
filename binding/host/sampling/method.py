"""What a method is to a run, and what a run reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch
from torch import Tensor

from ..attention.calls import ModelCall
from ..attention.taps import Tap

if TYPE_CHECKING:
    from .run import Run

Fact = object  # a frozen record of something that happened. The nodes put it into words.


class Method:
    """One method's part in one run. A subclass overrides what it needs."""

    moves: ClassVar[bool] = False  # whether `move` is to be called

    def start_noise(self, noise: Tensor) -> Tensor:
        return noise

    def move(self, step: int, x: Tensor, sigma: Tensor, call: dict[str, Any]) -> None:
        """Change the sampler's latent in place, before a step. `call` is the model call's rest."""

    def taps(self, call: ModelCall) -> Sequence[Tap]:
        return ()

    def finish(self, samples: Tensor) -> None:
        """The run has ended without an error."""


class Listener(Protocol):
    def __call__(self, report: "Report", request: "Request") -> None: ...


@dataclass(frozen=True, eq=False)
class Request:
    """A node's wish for a method. A model or a conditioning takes it to any number of runs."""

    order: ClassVar[int]  # a run starts its methods, and applies their taps, from the lowest
    listener: Listener | None = field(default=None, kw_only=True)  # gets each finished run's report

    def __deepcopy__(self, _: object) -> "Request":
        """A copy of a conditioning still carries its node's request."""
        return self

    def memory(self, run: "Run", shape: torch.Size) -> int:
        """Bytes that the host should keep free, before the model is loaded."""
        return 0

    @property
    def changes_layers(self) -> bool:
        """Whether its taps change what the network's layers compute."""
        return False

    def start(self, run: "Run") -> Sequence[Method]:
        """The model is loaded. A request with nothing to do records why."""
        raise NotImplementedError


@dataclass(frozen=True)
class Overridden:
    """A later node of the same kind has taken this one's place."""


@dataclass
class Report:
    """The facts of one run, by request."""

    facts: dict[Request, list[Fact]] = field(default_factory=dict)

    def find[Kind](self, kind: type[Kind]) -> list[Kind]:
        return [fact for facts in self.facts.values() for fact in facts if isinstance(fact, kind)]
