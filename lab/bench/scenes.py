"""Full-size models with random weights, and a prompt's conditionings for each way to sample it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import comfy.model_management
import nodes as host_nodes
import torch
from torch import Tensor

from ...binding.guidance.cast import Cast, Member
from ...binding.guidance.targets import Targets, Word
from ...binding.host.sampling.joining import conditioning_with
from ...binding.host.text.conditioning import KEY, Bindings
from ...binding.host.types import Conditioning
from ...binding.methods.regions import Prepared, RegionsRequest
from ...binding.spec import Spec
from ..random_models import FLUX, SD15, SDXL, Z_IMAGE, build, mmdit


class Model(NamedTuple):
    kind: str  # the host's class
    config: dict[str, Any]
    width: int  # of the text
    pooled: int
    length: Callable[[int], int]  # of a conditioning for so many tokens
    dtype: torch.dtype = torch.float16  # that the host picks on a GPU


def _chunks(tokens: int) -> int:
    return 77 * -(-tokens // 75)


_MEDIUM = mmdit(24, qk_norm="rms", x_block_self_attn_layers=list(range(13)))
MODELS = {
    "SD1.5": Model("SD15", SD15, 768, 768, _chunks),
    "SDXL": Model("SDXL", SDXL, 2048, 1280, _chunks),
    "SD3.5 Medium": Model("SD3", _MEDIUM, 4096, 2048, lambda t: _chunks(t) + max(t, 77)),
    "Z-Image": Model("ZImage", Z_IMAGE, 2560, 1, lambda t: t + 8, torch.bfloat16),
    "Flux.1": Model("Flux", FLUX, 4096, 768, lambda t: max(t, 256), torch.bfloat16),
}
MODELS[CUT_FLUX := "Flux.1, 2+4 blocks"] = MODELS["Flux.1"]._replace(  # for a CPU's memory
    config=FLUX | {"depth": 2, "depth_single_blocks": 4}
)
_TOKENS_PER_WORD = 1.3
_ABOUT_SUBJECTS = 0.8  # of a prompt


@torch.inference_mode()
def load(name: str, dtype: torch.dtype | None) -> Any:
    """Straight onto the device, where it stays. It takes the place of any other model."""
    comfy.model_management.unload_all_models()
    model, device = MODELS[name], comfy.model_management.get_torch_device()
    usual = torch.float32 if device.type == "cpu" else model.dtype
    return build(model.kind, model.config, dtype=dtype or usual, device=device)


@dataclass(frozen=True)
class Scene:
    model: str
    side: int = 1024
    steps: int = 8
    cfg: float = 1.0
    subjects: int = 2
    words: int = 50
    batch: int = 1

    @property
    def tokens(self) -> int:
        return round(self.words * _TOKENS_PER_WORD)

    @property
    def spans(self) -> list[range]:
        """Each subject's tokens."""
        each = int(self.tokens * _ABOUT_SUBJECTS / self.subjects)
        return [range(1 + at * each, 1 + (at + 1) * each) for at in range(self.subjects)]

    @property
    def latent(self) -> dict[str, Tensor]:
        channels = MODELS[self.model].config["in_channels"]
        return {"samples": torch.zeros(self.batch, channels, self.side // 8, self.side // 8)}

    @cached_property
    def positive(self) -> Conditioning:
        return self.encoded(self.tokens)

    @cached_property
    def negative(self) -> Conditioning:
        return self.encoded(self.tokens)

    @cached_property
    def apart(self) -> list[Conditioning]:
        """Per subject: its words, and the scene's."""
        others = (self.subjects - 1) * len(self.spans[0])
        return [self.encoded(self.tokens - others) for _ in self.spans]

    @cached_property
    def bound(self) -> Conditioning:
        """As Bind Prompt makes it. Each subject has a noun, and one part with its colour."""
        members = (Member("noun", (s[0],), tuple(s), has_parts=True) for s in self.spans)
        nouns, colours, parts = (
            [(Word(f"word{span[at]}", (span[at],)),) for span in self.spans] for at in range(3)
        )
        count = self.subjects
        owners = {at: at % count for at in range(2 * count)}
        targets = Targets((*nouns, *parts), tuple(enumerate(colours, count)), owners=owners)
        prepared = Prepared(Cast(tuple(members)), [own[0] for own in self.apart])
        request, ((text, extra),) = RegionsRequest(1.0), self.positive
        bindings = Bindings(Spec(""), targets, (), text, "").carrying(request, prepared)
        return conditioning_with([[text, extra | {KEY: (bindings,)}]], request)

    def encoded(self, tokens: int) -> Conditioning:
        model = MODELS[self.model]
        extra = {"pooled_output": torch.randn(1, model.pooled)}
        return [[torch.randn(1, model.length(tokens), model.width), extra]]

    @torch.inference_mode()
    def sample(self, model: Any, positive: Conditioning) -> Tensor:
        settings = (0, self.steps, self.cfg, "euler", "simple", positive, self.negative)
        return host_nodes.KSampler().sample(model, *settings, self.latent)[0]["samples"]

    def contenders(self, model: Any) -> dict[str, Callable[[], Tensor]]:
        return {
            "plain": partial(self.sample, model, self.positive),
            "regions": partial(self.sample, model, self.bound),
        }
