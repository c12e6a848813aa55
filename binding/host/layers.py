"""Naming and choosing the blocks whose attention is read."""

import re
from typing import Any

from comfy.ldm.modules.attention import SpatialTransformer
from torch import nn

from ..errors import BindingError
from .families import Family

_TERM = re.compile(r"(?:([a-z]+)[ .]*)?(?:(\d{1,9})(?: *- *(\d{1,9}) *(%)?)?)?")


def patch_size(network: Any) -> int:
    """The latent positions along each side of a joint-attention model's image token."""
    return int(getattr(network, "patch_size", None) or network.patch)


def attention_blocks(network: Any, family: Family) -> dict[tuple[str, int], Any]:
    """Every block that attends to the text, by stage and index, in the order they run."""
    if family.joint_blocks:
        return {("block", i): b for i, b in enumerate(getattr(network, family.joint_blocks))}
    stages: dict[str, Any] = {
        "input": network.input_blocks,
        "middle": [network.middle_block or []],
        "output": network.output_blocks,
    }
    return {
        (stage, i): layer
        for stage, blocks in stages.items()
        for i, block in enumerate(blocks)
        for layer in block
        if isinstance(layer, SpatialTransformer)
    }


def choose_blocks(network: nn.Module, family: Family, choice: str) -> dict[str, nn.Module]:
    """The blocks that a choice such as "input.7-8, middle" or "20-50%" names, term by term."""
    blocks = attention_blocks(network, family)
    depths = {key: 100 * (place + 0.5) / len(blocks) for place, key in enumerate(blocks)}
    chosen: set[tuple[str, int]] = set()
    for term in choice.lower().strip(", ").split(","):
        found = {key for key in blocks if _names(term.strip(), *key, depths[key])}
        if not found:
            known = ", ".join(f"{stage}.{i}" for stage, i in blocks)
            raise BindingError(
                f'The layer choice "{term.strip()}" matches no attention layer of this model. '
                f"Leave `layers` empty for the default, or choose from: {known}."
            )
        chosen |= found
    return {f"{stage}.{i}": block for (stage, i), block in blocks.items() if (stage, i) in chosen}


def _names(term: str, stage: str, index: int, depth: float) -> bool:
    match = _TERM.fullmatch(term)
    if not term or not match:
        return False
    name, first, last, percent = match.groups()
    in_range = first is None or int(first) <= (depth if percent else index) <= int(last or first)
    return in_range and name in (stage, "all", None)
