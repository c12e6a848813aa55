"""What guidance costs, on full-size architectures with random weights, in the real sampler."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from pprint import pformat
from typing import Any

import comfy.model_management
import comfy.utils
import torch

from ...binding.guidance.presets import PRESETS
from . import regions
from .latency import latencies
from .operations import operations
from .rivals import against_rivals
from .scenes import MODELS, load
from .timing import medians, peak_bytes, timed
from .updates import Case, Contenders

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
PARTS = ("update", "presets", "regions", "scaling", "rivals", "wide", "operations", "latency")
WIDE = (
    Case(),
    Case(batch=4),
    Case(entities=30, chunks=4),
    Case(side=1024),
    *(Case(name, 1024) for name in MODELS if name != "SD1.5"),
)


def _peak_gb() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    import resource  # not on Windows

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def _peer(dtype: torch.dtype) -> Any:
    from .peer import peer_update  # diffusers stays out of the process that measures our memory

    return peer_update(comfy.model_management.get_torch_device(), dtype)


def _alone(contender: str, dtype: str) -> float:
    """Peak memory, weights included, of a process that makes one update."""
    command = [sys.executable, str(Path(__file__).parents[1] / "boot.py"), "bench", "speed"]
    run = subprocess.run(
        [*command, "--dtype", dtype, "--memory-of", contender], stdout=subprocess.PIPE, check=True
    )
    return float(run.stdout.split()[-1])


def update(dtype: str, rounds: int) -> dict[str, Any]:
    """SD1.5 at 512 x 512."""
    memory = {name: _alone(name, dtype) for name in ("ours", "peer")}
    model = load("SD1.5", DTYPES[dtype])
    ours = Contenders(model, Case())
    peer = timed(ours.times, "peer", _peer(DTYPES[dtype]))
    for number in range(rounds + 1):
        print(f"round {number} of {rounds}" if number else "warming up", file=sys.stderr)
        ours.guided(candidates=2)
        peer()
        if not number:
            ours.times.clear()
            continue
        ours.structure("values")
        ours.uncut()
        ours.unfused()
        ours.structure("conjunction")
    t = medians(ours.times)
    tensors = {
        name: (peak_bytes(run) + model.model_size()) / 1e9
        for name, run in {"ours": ours.guided, "peer": peer}.items()
    }
    result = {
        "update_vs_step": t["update"] / t["step"],
        "update_vs_unfused_step": t["update"] / t["unfused_step"],
        "uncut_vs_step": t["uncut"] / t["step"],
        "peer_vs_update": t["peer"] / t["update"],
        "memory_vs_peer": memory["ours"] / memory["peer"],
        "tensors_vs_peer": tensors["ours"] / tensors["peer"],
        "structure_vs_plain": t["values"] / t["step"],
        "conjunction_vs_plain": t["conjunction"] / t["step"],
    }
    return result | {"seconds": t, "peak_gb": memory, "tensors_gb": tensors}


def wide(bench: regions.Bench) -> list[dict[str, Any]]:
    rows = []
    for name, cases in groupby(
        (c for c in WIDE if c.model in bench.models), lambda case: case.model
    ):
        model = load(name, bench.dtype)
        for case in cases:
            case = replace(case, side=min(case.side, bench.side))
            ours = Contenders(model, case)
            ours.guided()  # warms up
            ours.times.clear()
            for _ in range(bench.rounds):
                ours.guided()
            t = medians(ours.times)
            rows.append(asdict(case) | t | {"update_vs_step": t["update"] / t["step"]})
            print(rows[-1], file=sys.stderr)
        del model, ours
    return rows


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="dev.py bench speed", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS[:3])
    on_gpu = torch.cuda.is_available()
    models = [*MODELS][: -1 if on_gpu else 3]
    parser.add_argument("--models", nargs="+", choices=MODELS, default=models)
    parser.add_argument("--dtype", choices=DTYPES, help="by default the host's choice")
    parser.add_argument("--rounds", type=int, default=3 if on_gpu else 1)
    parser.add_argument("--side", type=int, default=1536 if on_gpu else 512, help="at most")
    parser.add_argument("--steps", type=int, help="of each whole run")
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=[*PRESETS])
    parser.add_argument("--cases", nargs="+", choices=regions.LARGER, default=[*regions.LARGER])
    parser.add_argument("--rivals", type=Path, help="a folder with FreeFuse and ComfyUI-ppm in it")
    parser.add_argument("--memory-of", choices=("ours", "peer"), help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if "rivals" in args.part and not args.rivals:
        parser.error("--part rivals needs --rivals FOLDER")
    return args


def main(argv: list[str]) -> None:
    args, on_gpu = _arguments(argv), torch.cuda.is_available()
    comfy.utils.set_progress_bar_enabled(False)
    dtype, for_sd15 = DTYPES.get(args.dtype), args.dtype or ("fp16" if on_gpu else "fp32")
    if args.memory_of:
        own = DTYPES[for_sd15]
        (
            _peer(own)
            if args.memory_of == "peer"
            else Contenders(load("SD1.5", own), Case()).guided
        )()
        print(_peak_gb())
        return
    bench = regions.Bench(args.models, dtype, args.rounds, args.side, args.steps)
    parts: dict[str, Callable[[], dict[str, Any]]] = {
        "update": lambda: update(for_sd15, args.rounds),
        "presets": lambda: regions.presets(bench, args.presets),
        "regions": lambda: regions.usual(bench),
        "scaling": lambda: {"scaling": regions.scaling(bench, args.cases)},
        "rivals": lambda: {"rivals": against_rivals(args.rivals, bench)},
        "wide": lambda: {"wide": wide(bench)},
        "operations": lambda: {"operations": operations(args.models)},
        "latency": lambda: {"latency": latencies()},
    }
    device = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    result: dict[str, Any] = {"device": device, "dtype": for_sd15}
    for part in args.part:
        result |= parts[part]()
    print(json.dumps(result, indent=2) if args.json else pformat(result, sort_dicts=False))
