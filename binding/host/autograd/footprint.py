"""How much memory a gradient pass needs. tests/test_footprint.py counts it at real sizes."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock
from torch import nn

from ..attention.reading import ReadingPass
from ..models.architecture import compute_dtype
from ..models.families import family_of
from ..text.conditioning import KEY
from ..types import Cond

_MARGIN = 1.19
# What a block's backward needs for a moment: values per token and channel, and per logit of a map.
_WORKING, _PER_LOGIT = 8, 3
_PADDED_TEXT = 512
_MOST_SUBJECTS = 8
_NOT_PER_TOKEN = re.compile("mod|ada|emb|norm", re.IGNORECASE)


class _Cost(NamedTuple):
    """One block's, in values for one image."""

    given: float
    kept: float
    working: float


class Footprint:
    """The blocks that a pass on one cond runs, up to the last one read, and what they keep."""

    def __init__(self, reading: ReadingPass, cond: Cond) -> None:
        self._reading, self._cond = reading, cond
        self._blocks = list(_blocks(reading))
        self._known: dict[torch.Size, list[_Cost]] = {}

    @property
    def modules(self) -> list[nn.Module]:
        return [module for module, _ in self._blocks]

    def needed(self, shape: torch.Size, frugal: bool) -> int:
        """Bytes for a latent of this shape. A frugal pass holds one image and one block."""
        if shape not in self._known:
            self._known[shape] = list(self._costs(shape))
        costs, dtype = self._known[shape], compute_dtype(self._reading.patcher.model)
        held = peak = 0.0
        for given, kept, working in costs:
            held += given if frugal else kept
            peak = max(peak, held + frugal * kept + working)
        if dtype == torch.float16:  # nothing is freed, in case the backward must run again
            most = max(cost.working + frugal * cost.kept for cost in costs)
            peak = held + most + frugal * costs[-1].kept
        return int(_MARGIN * peak * dtype.itemsize * (1 if frugal else shape[0]))

    def _costs(self, shape: torch.Size) -> Iterator[_Cost]:
        cond, architecture = self._cond, self._reading.architecture
        area, text = math.prod(shape[2:]), cond["cross_attn"].shape[1]
        if family_of(self._reading.patcher).pads_left or "t5xxl_ids" in cond:  # Flux.2, Anima
            text = max(text, _PADDED_TEXT)
        references = sum(math.prod(x.shape[2:]) for x in cond.get("reference_latents") or ())
        subjects = sum(min(len(b.spec.subjects), _MOST_SUBJECTS) for b in cond.get(KEY, ()))
        subjects *= architecture.takes_other_text
        read = {site.module for site in self._reading.sites}
        for module, density in self._blocks:
            (width, kept), cells = _per_token(module), area * density
            tokens, logits = cells, cells * text * _heads(module, width)
            if not architecture.is_cross:
                tokens += references * density + text
            elif isinstance(module, ResBlock):
                logits = 0
            else:  # keys and values are the text's; regions attend once more per subject
                kept += (subjects - 2) * width
                if not read.isdisjoint(module.modules()):  # its map is kept, in fp32
                    kept += 2 * logits / cells
            yield _Cost(
                tokens * width, tokens * kept, _WORKING * tokens * width + _PER_LOGIT * logits
            )


def _blocks(reading: ReadingPass) -> Iterator[tuple[nn.Module, float]]:
    """Each with its image tokens per latent position."""
    architecture = reading.architecture
    own = [(block.module, block.density) for block in architecture.blocks()]
    more = [*getattr(architecture.network, "noise_refiner", ())]
    if modes := getattr(architecture.network, "content_mode_blocks", None):  # Flux.3
        more += modes["image"]
    for patch in reading.patcher.model_patches_models():  # Z-Image's and Qwen's ControlNets
        for name in ("control_noise_refiner", "control_layers", "control_blocks"):
            more += getattr(patch.model, name, ())
    yield from ((module, own[0][1]) for module in more)
    for module, density in own:
        yield module, density
        if reading.sites[-1].module in module.modules():
            return


def _heads(block: nn.Module, width: int) -> int:
    named = (vars(m).get("num_heads") or vars(m).get("n_heads") for m in block.modules())
    return next(filter(None, named), width // 128)


def _per_token(block: Any) -> tuple[int, float]:
    """A block's width, and the values that it keeps.

    Linear layers keep nothing, but a norm, an attention or an activation keeps each one's output.
    """
    if isinstance(block, ResBlock):
        return block.channels, 2 * (block.channels + block.out_channels)
    if hasattr(block, "x_block"):  # SD3's streams differ, and hold on to their q, k and v whole
        width, kept = _per_token(block.x_block)
        return width, kept + width
    leaves = {name: module for name, module in block.named_modules() if not module._modules}
    linears = [
        (module.in_features, module.out_features)
        for name, module in leaves.items()
        if hasattr(module, "in_features") and not _NOT_PER_TOKEN.search(name)
    ]
    if not linears:  # packed into another pack's kernels, which have no gradient
        return 0, 0
    hidden, width = narrowing = max(linears)  # the feed-forward's last layer
    streams = linears.count(narrowing)  # the text may have layers of its own
    outputs = [size / streams for _, size in linears]
    norms = sum("Norm" in type(module).__name__ for module in leaves.values()) / streams
    is_gated = sum(size for _, size in linears if size >= hidden) > 1.9 * hidden * streams
    is_capped = "proj.ffn_up_gate" in leaves  # MOSS puts both halves through a tanh as well
    return width, sum(outputs) + (norms - 1) * width + (is_gated + 3 * is_capped) * hidden
