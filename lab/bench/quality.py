"""The share of right pictures on the proving ground, by model, method and prompt set."""

import argparse
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import comfy.utils
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.stats import binomtest

from ...binding.guidance.presets import Settings
from ...binding.guidance.step import Step
from ..ground import models, scenes
from ..ground.scenes import SIDE
from ..ground.worlds import verdict, world_of
from .methods import METHODS, SAMPLING, draw

BATCH = 15
REPORTED, TUNING = 0, 1000  # the first seed of each
_SHOWN = 8
_SMALL_WORDS = {"a", "and", "wearing", "hat", "coat", "on", "the", "background"}


def measure(
    loaded: Any,
    method: str,
    own: Settings | None,
    prompts: list[Any],
    tuning: bool = False,
    **sampling: Any,
) -> dict[str, Any]:
    right, flawed, seconds = 0, 0, 0.0
    samples = []
    for seed, caption in enumerate(prompts, TUNING if tuning else REPORTED):
        start = time.process_time()
        pictures = draw(
            loaded[0],
            loaded[1],
            METHODS[method],
            own or Settings(),
            caption,
            seed,
            BATCH,
            **sampling,
        )
        seconds += time.process_time() - start
        samples.append(pictures[0].numpy())
        for is_right, is_malformed in (verdict(picture, caption) for picture in pictures.numpy()):
            right, flawed = right + is_right, flawed + is_malformed
    count = len(prompts) * BATCH
    interval = binomtest(right, count).proportion_ci(method="wilson")
    strip = np.round((np.concatenate(samples[:_SHOWN], 1) + 1) * 127.5).astype(np.uint8)
    cell = {"right": right / count, "low": interval.low, "high": interval.high}
    return cell | {
        "flawed": flawed / count,
        "seconds": seconds / count,
        "strip": Image.fromarray(strip),
    }


def _own(name: str, step: float | None) -> Settings | None:
    """A published method is given a tuned step, and the layers that the model was trained at."""
    return (
        Settings(step=Step("gradient", step), layers=models.RECIPES[name].layers) if step else None
    )


def table(cells: dict[str, dict[str, Any]]) -> str:
    sets = [*next(iter(cells.values()))]
    rows = [
        f"| Method | {' | '.join(sets)} | Mean | Malformed | CPU ms |",
        "|---" * (len(sets) + 4) + "|",
    ]
    for method, row in cells.items():
        shares = [
            f"{100 * c['right']:.0f} ({100 * c['low']:.0f}-{100 * c['high']:.0f})"
            for c in row.values()
        ]
        means = [
            f"{100 * np.mean([c[key] for c in row.values()]):.1f}" for key in ("right", "flawed")
        ]
        cost = f"{1000 * np.mean([cell['seconds'] for cell in row.values()]):.0f}"
        rows.append(f"| {' | '.join([method, *shares, *means, cost])} |")
    return "\n".join(rows)


def contact_sheet(
    name: str, cells: dict[str, dict[str, Any]], sets: dict[str, list[Any]]
) -> Image.Image:
    """The first picture of each set's first prompts, which head the columns."""
    left, top, width = 150, 96, _SHOWN * SIDE + 12
    sheet = Image.new("RGB", (left + len(sets) * width, top + len(cells) * (SIDE + 2)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(9)
    pen.multiline_text((4, 4), f"{name}\nA tiny test model,\nnot Stable Diffusion.", "black", font)
    for column, prompts in enumerate(sets.values()):
        for at, caption in enumerate(prompts[:_SHOWN]):
            words = [w for w in re.findall(r"\w+", str(caption)) if w not in _SMALL_WORDS]
            place = (left + column * width + at * SIDE, 0)
            pen.multiline_text(
                place, "\n".join(word[:6] for word in words), "black", font, spacing=1
            )
    for row, (method, found) in enumerate(cells.items()):
        pen.text((4, top + row * (SIDE + 2) + 10), method, "black", ImageFont.load_default(13))
        for column, cell in enumerate(found.values()):
            sheet.paste(cell["strip"], (left + column * width, top + row * (SIDE + 2)))
    return sheet


def tune(name: str, methods: list[str], steps: list[float], prompts: int) -> None:
    loaded, world = models.load(name), world_of(name)
    sets = [world.captions(kind, prompts, tuning=True) for kind in world.SETS]
    for method in methods:
        for step in steps:
            cells = [measure(loaded, method, _own(name, step), captions, True) for captions in sets]
            shares = " ".join(f"{cell['right']:.2f}" for cell in cells)
            mean, flawed = (np.mean([c[key] for c in cells]) for key in ("right", "flawed"))
            print(
                f"{name} {method} step {step}: {shares} mean {mean:.3f} flawed {flawed:.3f}",
                flush=True,
            )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="dev.py bench quality", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the shares as JSON")
    parser.add_argument("--models", nargs="+", choices=models.RECIPES, default=[*models.RECIPES])
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, help="default: all, or three for other worlds"
    )
    parser.add_argument("--sets", nargs="+", help="default: all of a model's prompt sets")
    parser.add_argument("--steps", type=int, default=SAMPLING["steps"])
    parser.add_argument("--cfg", type=float, default=SAMPLING["cfg"])
    parser.add_argument("--prompts", type=int, default=20, help=f"per cell; {BATCH} pictures each")
    parser.add_argument(
        "--tune",
        nargs="+",
        type=float,
        metavar="STEP",
        help="try these instead, on other prompts and seeds",
    )
    parser.add_argument("--out", type=Path, default=Path("bench-output"), metavar="DIR")
    args = parser.parse_args(argv)
    comfy.utils.set_progress_bar_enabled(False)
    shares: dict[str, Any] = {}
    for name in args.models:
        world = world_of(name)
        methods = args.methods or [
            *(METHODS if world is scenes else ("plain", "regions", "balanced"))
        ]
        if args.tune:
            tune(name, methods, args.tune, args.prompts)
            continue
        kinds = [kind for kind in world.SETS if kind in (args.sets or world.SETS)]
        if not kinds:
            parser.error(f"The prompt sets of {name} are: {', '.join(world.SETS)}.")
        loaded = models.load(name)
        sets = {kind: world.captions(kind, args.prompts, tuning=False) for kind in kinds}
        cells: dict[str, dict[str, Any]] = {}
        done: dict[Any, dict[str, Any]] = {}
        for method in methods:
            if METHODS[method].structure and models.RECIPES[name].joint:
                continue
            print(f"{name}: {method}", file=sys.stderr)
            step, weights = METHODS[method].steps.get(name), METHODS[method].settings.weights
            cells[method] = {}
            for kind, prompts in sets.items():
                # Where there is no relation, its loss's weight makes no difference.
                same = ("ablation" if weights else method, kind)
                key = (*same, *[*weights.values()][: 3 if kind == "relation" else 2])
                if key not in done:
                    done[key] = measure(
                        loaded, method, _own(name, step), prompts, steps=args.steps, cfg=args.cfg
                    )
                cells[method][kind] = done[key]
        shares[name] = {
            method: {kind: cell["right"] for kind, cell in row.items()}
            | {"malformed": float(np.mean([cell["flawed"] for cell in row.values()]))}
            for method, row in cells.items()
        }
        args.out.mkdir(parents=True, exist_ok=True)
        contact_sheet(name, cells, sets).save(args.out / f"quality-{name}.png")
        print(f"\n{name}\n{table(cells)}", file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps(shares, indent=2))
