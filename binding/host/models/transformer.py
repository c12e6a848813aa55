"""What all diffusion transformers share: stages of blocks, over square patches of the latent."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .architecture import Architecture, Block


class Transformer(Architecture):
    def __init__(self, network: Any, stages: Mapping[str, str], patch: str | None) -> None:
        """These name attributes: each stage's list of blocks, and a patch's side if it is not 1."""
        super().__init__(network)
        side = getattr(network, patch) if patch else 1
        self._patch: int = side[-1] if isinstance(side, Sequence) else side
        self._blocks = [
            (stage, index, block)
            for stage, name in stages.items()
            for index, block in enumerate(getattr(network, name))
        ]
        counts = Counter(stage for stage, _, _ in self._blocks)
        self._main = main = "block" if counts["block"] else next(iter(counts))
        self.default_layers = f"{main}.{counts[main] // 4}-{counts[main] // 2}"

    def grid(self, size: Sequence[int]) -> tuple[int, int]:
        return -(-size[-2] // self._patch), -(-size[-1] // self._patch)

    def blocks(self) -> Iterator[Block]:
        return (Block(block, self._patch**-2) for _, _, block in self._blocks)
