"""What guidance costs, on full-size architectures with random weights, in the real sampler."""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.samplers
import comfy.utils
import torch

from ...binding.guidance.presets import PRESETS
from ...binding.host.models.families import FAMILIES
from .latency import latencies
from .regions import costs, preset_costs
from .timing import Case, Contenders, Times, load, timed

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
STEPS = 20
WIDE = (
    Case(),
    Case(batch=4),
    Case(entities=30, chunks=4),
    Case(side=1024),
    Case("SDXL", 1024),
    *(Case("SD3.5 Medium", side) for side in (512, 1024)),
    *(Case("Flux.1, 2+4 blocks", side) for side in (512, 1024, 1536)),
)


def _medians(times: Times) -> dict[str, float]:
    return {name: statistics.median(found) for name, found in times.items()}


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


def headline(dtype: str, rounds: int) -> dict[str, Any]:
    """SD1.5 at 512 x 512. Whole-image ratios are composed from the timed steps."""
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
    t = _medians(ours.times)
    result = {
        "update_vs_step": t["update"] / t["step"],
        "update_vs_unfused_step": t["update"] / t["unfused_step"],
        "uncut_vs_step": t["uncut"] / t["step"],
        "peer_vs_update": t["peer"] / t["update"],
        "memory_vs_peer": memory["ours"] / memory["peer"],
        "structure_vs_plain": t["values"] / t["step"],
        "conjunction_vs_plain": t["conjunction"] / t["step"],
    }
    for name, preset in PRESETS.items():  # at most: all but the paper's stop once the terms hold
        paper = FAMILIES["SD15"].window * STEPS * preset.updates
        extra = (len(preset.marks) if preset.marks else paper) * t["update"]
        extra += preset.candidates * t["candidate"] if preset.candidates > 1 else 0
        result[f"{name}_vs_plain"] = 1 + extra / (STEPS * t["step"])
    return result | {"seconds": t, "peak_gb": memory}


def wide(dtype: str, rounds: int) -> list[dict[str, Any]]:
    rows = []
    for name, cases in groupby(WIDE, lambda case: case.model):
        model = load(name, DTYPES[dtype])
        Contenders(model, Case(name, 256)).guided()  # warms up
        for case in cases:
            ours = Contenders(model, case)
            if torch.cuda.is_available():
                torch.cuda.reset_peak_memory_stats()
            for _ in range(rounds):
                ours.guided()
            t = _medians(ours.times)
            rows.append(asdict(case) | t | {"update_vs_step": t["update"] / t["step"]})
            rows[-1] |= {"peak_vram_gb": _peak_gb()} if torch.cuda.is_available() else {}
            print(rows[-1], file=sys.stderr)
        del model, ours
        comfy.model_management.unload_all_models()
    return rows


def main(argv: list[str]) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="dev.py bench speed", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--dtype", choices=DTYPES, default="fp16" if on_gpu else "fp32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--part", choices=("headline", "regions", "presets", "wide", "latency"), default="headline"
    )
    parser.add_argument("--steps", type=int, default=STEPS, help="for --part presets")
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=["fast", "balanced"])
    parser.add_argument("--memory-of", choices=("ours", "peer"), help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    comfy.utils.set_progress_bar_enabled(False)
    if args.memory_of:
        dtype = DTYPES[args.dtype]
        (
            Contenders(load("SD1.5", dtype), Case()).guided
            if args.memory_of == "ours"
            else _peer(dtype)
        )()
        print(_peak_gb())
        return
    device = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    result: dict[str, Any] = {"device": device, "dtype": args.dtype}
    if args.part == "headline":
        result |= headline(args.dtype, args.rounds)
    if args.part in ("headline", "regions"):
        result |= costs(DTYPES[args.dtype], args.rounds)
    elif args.part == "presets":
        result |= preset_costs(DTYPES[args.dtype], args.rounds, args.steps, args.presets)
    else:
        result[args.part] = wide(args.dtype, args.rounds) if args.part == "wide" else latencies()
    lines = (f"{key:22} {f'{v:.3f}' if isinstance(v, float) else v}" for key, v in result.items())
    print(json.dumps(result, indent=2) if args.json else "\n".join(lines))
