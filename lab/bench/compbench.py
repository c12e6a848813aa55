"""T2I-CompBench's colour, shape, texture and position scores, for a real checkpoint."""

import argparse
import json
import queue
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import requests
import torch
from PIL import Image
from tqdm import tqdm

from ...binding.guidance.presets import PRESETS
from ..server import Client, ServerError, serve
from .scorers import attribute_score, position_score

SETS = ("color", "shape", "texture", "spatial")

Job = tuple[Path, str, str, int]  # file, prompt, method, seed


def workflow(settings: dict[str, Any], prompt: str, method: str, seed: int) -> dict[str, Any]:
    """At strength 0, R-Bind KSampler is the stock KSampler."""
    size = {"width": settings["size"], "height": settings["size"], "batch_size": 1}
    sampler = {
        **{"model": ["load", 0], "positive": ["encode", 0], "negative": ["negative", 0]},
        **{"latent_image": ["empty", 0], "seed": seed, "denoise": 1.0},
        **{"steps": settings["steps"], "cfg": settings["cfg"]},
        **{"sampler_name": "euler", "scheduler": "normal"},
        **{
            "preset": method if method in PRESETS else "paper",
            "strength": float(method in PRESETS),
        },
    }
    nodes = {
        "load": ("CheckpointLoaderSimple", {"ckpt_name": settings["checkpoint"]}),
        "extract": ("SemBindExtract", {"text": prompt, "extractor": "builtin"}),
        "encode": ("SemBindEncode", {"clip": ["load", 1], "spec": ["extract", 0]}),
        "negative": ("CLIPTextEncode", {"clip": ["load", 1], "text": ""}),
        "empty": ("EmptyLatentImage", size),
        "sample": ("SemBindKSampler", sampler),
        "decode": ("VAEDecode", {"samples": ["sample", 0], "vae": ["load", 2]}),
        "out": ("PreviewImage", {"images": ["decode", 0]}),
    }
    if method == "regions":
        del nodes["extract"]
        own = {"clip": ["load", 1], "text": prompt, "strength": 1.0, "edits": ""}
        nodes["encode"] = ("SemBindPrompt", own)
        del sampler["preset"], sampler["strength"]
        nodes["sample"] = ("KSampler", sampler)
    return {key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in nodes.items()}


def generate(servers: list[Client], settings: dict[str, Any], jobs: list[Job]) -> None:
    """Each server takes the next picture when it is free. A file appears only when it is whole."""
    free: queue.SimpleQueue[Client] = queue.SimpleQueue()
    for server in servers:
        free.put(server)

    def make(job: Job) -> None:
        file, server = job[0], free.get()
        try:
            (image,) = server.images(server.run(workflow(settings, *job[1:]))["out"])
        finally:
            free.put(server)
        file.parent.mkdir(parents=True, exist_ok=True)
        image.save(file.with_suffix(".part"), "PNG")
        file.with_suffix(".part").replace(file)

    pool = ThreadPoolExecutor(len(servers))
    try:
        list(tqdm(pool.map(make, jobs), "pictures", len(jobs)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def score(jobs: list[Job]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, list[float]]] = {}
    for file, prompt, method, _ in tqdm(jobs, "scores"):
        kind, saved = file.parent.name, file.with_suffix(".json")
        if not saved.exists() or not saved.stat().st_size:
            scorer = position_score if kind == "spatial" else attribute_score
            saved.write_text(json.dumps(scorer(Image.open(file), prompt)))
        if (value := json.loads(saved.read_bytes())) is not None:
            found.setdefault(method, {}).setdefault(kind, []).append(value)
    return {
        method: {
            k: {"score": 100 * statistics.fmean(v), "pictures": len(v)} for k, v in row.items()
        }
        for method, row in found.items()
    }


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="dev.py bench compbench", description=__doc__)
    add = parser.add_argument
    add("--checkpoint", required=True, metavar="FILE", help="with --server, the name listed there")
    add("--data", type=Path, required=True, metavar="DIR", help="holds color_val.txt and the rest")
    add("--server", nargs="+", metavar="URL", help="servers with this pack; else one is started")
    add("--out", type=Path, default=Path("bench-output/compbench"), metavar="DIR")
    add("--sets", nargs="+", choices=SETS, default=SETS)
    add(
        "--methods",
        nargs="+",
        choices=["plain", "regions", *PRESETS],
        default=["plain", "regions", "paper", "balanced"],
    )
    add("--prompts", type=int, default=300, help="per set")
    add("--seeds", type=int, default=10, help="pictures per prompt")
    add("--steps", type=int, default=50)
    add("--cfg", type=float, default=7.5)
    add("--size", type=int, default=512)
    return parser.parse_args(argv)


def _run(args: argparse.Namespace) -> None:
    checkpoint = args.checkpoint if args.server else Path(args.checkpoint).name
    settings = {"checkpoint": checkpoint, "steps": args.steps, "cfg": args.cfg, "size": args.size}
    texts = {
        kind: (args.data / f"{kind}_val.txt").read_text(encoding="utf-8") for kind in args.sets
    }
    jobs = [
        (args.out / method / kind / f"{number}-{seed}.png", prompt.strip(), method, seed)
        for kind, text in texts.items()
        for number, prompt in enumerate(text.strip().splitlines()[: args.prompts])
        for seed in range(args.seeds)
        for method in args.methods
    ]
    args.out.mkdir(parents=True, exist_ok=True)
    record = args.out / "settings.json"
    if (
        record.exists()
        and json.loads(record.read_bytes()) != settings
        and any(args.out.rglob("*.png"))
    ):
        sys.exit(f"{args.out} holds a run with other settings ({record}). Choose another --out.")
    record.write_text(json.dumps(settings))
    if missing := [job for job in jobs if not job[0].exists()]:
        with ExitStack() as stack:
            servers = [Client(url) for url in args.server or ()]
            if not servers:
                file = Path(args.checkpoint).resolve(strict=True)
                own = stack.enter_context(serve(use_gpu=torch.cuda.is_available()))
                own.add_model("checkpoints", checkpoint).symlink_to(file)
                servers.append(own)
            generate(servers, settings, missing)
    results = json.dumps(score(jobs), indent=2)
    (args.out / "scores.json").write_text(results)
    print(results)


def main(argv: list[str]) -> None:
    try:
        _run(_arguments(argv))
    except (OSError, ServerError, requests.RequestException) as error:
        sys.exit(f"{error}\nFinished pictures are kept; run the same command to go on.")
