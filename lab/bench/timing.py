"""Measuring time and memory, on a CPU or a CUDA device."""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn

from ...binding.host.swap import swapped

Times = defaultdict[str, list[float]]


def timed(times: Times, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def call(*args: Any, **kwargs: Any) -> Any:
        start = now()
        result = function(*args, **kwargs)
        times[name].append(now() - start)
        return result

    return call


def medians(times: Times) -> dict[str, float]:
    return {name: statistics.median(found) for name, found in times.items()}


def race(contenders: Mapping[str, Callable[[], Tensor]], rounds: int) -> dict[str, float]:
    """The seconds of a whole "plain" run, and each other contender's time against it.

    The ratios are medians over rounds, whose order alternates. A GPU gets one more to warm up.
    """
    times, spare = Times(list), int(torch.cuda.is_available())
    for number in range(spare + rounds):
        order = [*contenders][:: -1 if number % 2 else 1]
        found = {name: timed(times, name, contenders[name])() for name in order}
        plain = found.pop("plain")
        if idle := [name for name, x in found.items() if x.equal(plain) or not x.isfinite().all()]:
            sys.exit(f"The picture is the plain one, or not finite, under {' and '.join(idle)}.")
        if number < spare:
            times.clear()
    seconds = torch.tensor(times.pop("plain"))
    ratios = {name: torch.tensor(own) / seconds for name, own in times.items()}
    return {name: x.quantile(0.5).item() for name, x in ({"plain_s": seconds} | ratios).items()}


def paced_race(
    network: nn.Module, contenders: Mapping[str, Callable[[], Tensor]], rounds: int
) -> dict[str, float]:
    """A race of contenders that make the same model calls, with steadier ratios for a CPU.

    A shared processor's speed drifts from run to run. So for a `_paced` ratio each run's time is
    divided by the time of its own feed-forward layers, which no contender changes.
    """
    if torch.cuda.is_available():  # where timing a layer would wait for the device
        return race(contenders, rounds)
    spent, paces = Times(list), Times(list)

    def paced(name: str) -> Tensor:
        spent.clear()
        result = timed(spent, "run", contenders[name])()
        paces[name].append(sum(spent["run"]) / sum(spent["layers"]))
        return result

    with ExitStack() as stack:
        for path, layer in network.named_modules():
            narrows = getattr(layer, "in_features", 0) > 2 * getattr(layer, "out_features", 0)
            if narrows and "attn" not in path:
                forward = timed(spent, "layers", layer.forward)
                stack.enter_context(swapped(vars(layer), "forward", forward))
        found = race({name: partial(paced, name) for name in contenders}, rounds)
    plain = (each := medians(paces)).pop("plain")
    return found | {f"{name}_paced": pace / plain for name, pace in each.items()}


def peak_bytes(run: Callable[[], Any]) -> int:
    """The most memory that tensors made during `run` hold at once."""
    if comfy.model_management.get_torch_device().type == "cuda":
        run()  # which loads the weights
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    results: Any = profile.profiler
    events = [event for event in results.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())
