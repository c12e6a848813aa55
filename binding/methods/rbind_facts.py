"""What R-Bind records about a run."""

from dataclasses import dataclass
from enum import Enum, auto

from ..guidance.presets import Plan


class NotGuided(Enum):
    STRENGTH_IS_0 = auto()
    NO_BINDINGS = auto()
    NOTHING_TO_BIND = auto()
    NOTHING_TO_PART = auto()  # no two subjects that attention can tell apart, and no count
    WEIGHTS_ARE_0 = auto()
    SECOND_PASS = auto()
    OUT_OF_WINDOW = auto()
    OUT_OF_TIME_RANGE = auto()


@dataclass(frozen=True)
class Refused:
    """The model or one of its patches gives no gradient."""

    cause: str
    advice: str


@dataclass(frozen=True)
class Unmovable:
    sampler: str


@dataclass(frozen=True)
class LeftOut:
    limit: int | None
    entities: list[str]


@dataclass(frozen=True)
class Guided:
    family: str
    blocks: list[str]
    plan: Plan
    aims: dict[str, list[str]]  # by term, of the prompts that took part
    missed: list[str]  # the aims of those whose time range or strength kept them out
    steps: int  # of the whole run
    losses: list[tuple[int, dict[str, float]]]  # per check: its step, and each term's batch mean
    moves: list[int]  # the step of each check that moved an image
    was_frugal: bool
    skipped: list[int]  # per image, the updates whose gradient was not finite
