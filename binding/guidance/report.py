"""What a run did, for the user."""

from dataclasses import dataclass, field


@dataclass
class Report:
    lines: list[str] = field(default_factory=list)
    # Per update: its step, and the three losses before it, averaged over the batch.
    losses: list[tuple[int, list[float]]] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join(self.lines)
