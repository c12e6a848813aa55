"""What Bind Prompt and the presets cost: whole runs beside plain ones, on random weights."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import comfy.model_management
import nodes as host_nodes
import torch

from ...binding.guidance.cast import Cast, Member
from ...binding.guidance.presets import PRESETS, Settings
from ...binding.guidance.targets import Targets, Word
from ...binding.host.sampling.joining import conditioning_with
from ...binding.host.text.conditioning import KEY, Bindings
from ...binding.methods.rbind import with_rbind
from ...binding.methods.regions import Prepared, RegionsRequest, Shared
from ...binding.spec import Spec
from .timing import MODELS, Times, load, peak_bytes, timed

# The picture's side and cfg. Regions act in three of five steps, as in 12 of 20.
CASES = {
    "SD1.5": (512, 7.5),
    "SDXL": (1024, 1.0),
    "SD3.5 Medium": (512, 1.0),
    "Flux.1, 2+4 blocks": (1024, 1.0),
}
STEPS = 5
_CAST = Cast(
    tuple(
        Member(name, (first + 1,), tuple(range(first, first + 12)), has_parts=True)
        for name, first in (("woman", 1), ("man", 15))
    )
)


_WORDS = [(Word(f"word{at}", (at,)),) for at in range(30)]
# Each subject's noun, and one part with its colour.
_TARGETS = Targets(
    tuple(_WORDS[at] for at in (2, 6, 16, 20)),
    ((1, _WORDS[5]), (3, _WORDS[19])),
    owners={0: 0, 1: 0, 2: 2, 3: 2},
)


def _contenders(name: str, model: Any) -> dict[str, Callable[[int], Any]]:
    (side, cfg), (_, _, tokens, width, pooled) = CASES[name], MODELS[name]
    text, negative, *apart = torch.randn(4, 1, tokens, width)
    extra = {"pooled_output": torch.randn(1, pooled)}

    def check(report: Any, request: Any) -> None:
        if not report.find(Shared):
            sys.exit(f"The regions did not act on {name}: {report.facts[request]}")

    request = RegionsRequest(1.0, listener=check)
    prepared = Prepared(_CAST, [[own, {}] for own in apart])
    bindings = Bindings(Spec(""), _TARGETS, (), text, "").carrying(request, prepared)

    @torch.inference_mode()
    def sample(model: Any, positive: Any, steps: int) -> None:
        empty = {"samples": torch.zeros(1, 4, side // 8, side // 8)}
        sampling = (0, steps, cfg, "euler", "simple")
        host_nodes.KSampler().sample(model, *sampling, positive, [[negative, extra]], empty)

    bound = conditioning_with([[text, extra | {KEY: (bindings,)}]], request)
    guided = {key: with_rbind(model, preset, 1.0, Settings()) for key, preset in PRESETS.items()}
    return {
        "plain": partial(sample, model, [[text, extra]]),
        "regions": partial(sample, model, bound),
        **{key: partial(sample, patched, bound) for key, patched in guided.items()},
    }


def preset_costs(dtype: torch.dtype, rounds: int, steps: int, presets: list[str]) -> dict[str, Any]:
    """On SD1.5. With random weights no term ever holds, so every update is made."""
    contenders, times = _contenders("SD1.5", load("SD1.5", dtype)), Times(list)
    contenders["fast"](1)  # warms up
    for number in range(rounds):
        for key in ["plain", *presets][:: -1 if number % 2 else 1]:
            timed(times, key, contenders[key])(steps)
    plain = statistics.median(times["plain"])
    ratios = {f"{key}_vs_plain": statistics.median(times[key]) / plain for key in presets}
    return ratios | {"seconds": dict(times)}


def costs(dtype: torch.dtype, rounds: int) -> dict[str, dict[str, Any]]:
    """Two subjects. Peak memory is the weights and the tensors of one step, which also warms up."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in CASES:
        model, times = load(name, dtype), Times(list)
        contenders = dict(islice(_contenders(name, model).items(), 2))
        peak = {
            key: peak_bytes(partial(run, 1)) + model.model_size() for key, run in contenders.items()
        }
        for number in range(rounds):
            for key in sorted(contenders, reverse=bool(number % 2)):
                timed(times, key, contenders[key])(STEPS)
        plain, regions = (statistics.median(times[key]) for key in contenders)
        found["regions_vs_plain"][name] = regions / plain
        found["regions_memory_vs_plain"][name] = peak["regions"] / peak["plain"]
        found["regions_seconds"][name] = dict(times)
        print(name, {key: value[name] for key, value in found.items()}, file=sys.stderr)
        del model, contenders
        comfy.model_management.unload_all_models()
    return found
