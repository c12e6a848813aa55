"""The share of right pictures on the proving ground, by model, method and prompt set."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import comfy.utils
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.stats import binomtest

from ..ground import models
from ..ground.judge import find_things, is_right
from ..ground.scenes import SIDE, captions
from .methods import METHODS, draw

SETS = ("two", "three", "relation")
BATCH = 15
REPORTED, TUNING = 0, 1000  # the first seed of each
_SHOWN = 8


def measure(
    loaded: Any, method: str, step: float | None, kind: str, prompts: int, tuning: bool
) -> dict[str, Any]:
    right, flawed, seconds = 0, 0, 0.0
    samples = []
    for seed, caption in enumerate(captions(kind, prompts, tuning), TUNING if tuning else REPORTED):
        start = time.process_time()
        pictures = draw(loaded[0], loaded[1], METHODS[method], step, caption, seed, BATCH).numpy()
        seconds += time.process_time() - start
        samples.append(pictures[0])
        for picture in pictures:
            things = find_things(picture)
            right += is_right(picture, caption)
            flawed += not all(things) or len(things) > len(caption.things)
    count = prompts * BATCH
    interval = binomtest(right, count).proportion_ci(method="wilson")
    strip = np.round((np.concatenate(samples[:_SHOWN], 1) + 1) * 127.5).astype(np.uint8)
    cell = {"right": right / count, "low": interval.low, "high": interval.high}
    return cell | {
        "flawed": flawed / count,
        "seconds": seconds / count,
        "strip": Image.fromarray(strip),
    }


def table(cells: dict[str, dict[str, Any]]) -> str:
    rows = [
        f"| Method | {' | '.join(SETS)} | Mean | Extra or malformed | CPU ms |",
        "|---" * 7 + "|",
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


def contact_sheet(name: str, cells: dict[str, dict[str, Any]], prompts: int) -> Image.Image:
    """The first picture of each set's first prompts, which head the columns."""
    left, top, width = 150, 64, _SHOWN * SIDE + 12
    sheet = Image.new("RGB", (left + len(SETS) * width, top + len(cells) * (SIDE + 2)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(9)
    pen.multiline_text((4, 4), f"{name}\nA tiny test model,\nnot Stable Diffusion.", "black", font)
    for column, kind in enumerate(SETS):
        for at, caption in enumerate(captions(kind, prompts, tuning=False)[:_SHOWN]):
            words = [word for thing in caption.things for word in thing]
            words[2:2] = [caption.relation] if caption.relation else []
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
    loaded = models.load(name)
    for method in methods:
        for step in steps:
            cells = [measure(loaded, method, step, kind, prompts, True) for kind in SETS]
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
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS])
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
        if args.tune:
            tune(name, args.methods, args.tune, args.prompts)
            continue
        loaded = models.load(name)
        cells: dict[str, dict[str, Any]] = {}
        done: dict[Any, dict[str, Any]] = {}
        for method in args.methods:
            if METHODS[method].structure and models.RECIPES[name].joint:
                continue
            print(f"{name}: {method}", file=sys.stderr)
            step, weights = METHODS[method].steps.get(name), METHODS[method].settings.weights
            cells[method] = {}
            for kind in SETS:
                # Where there is no relation, its loss's weight makes no difference.
                same = (METHODS[method].preset, METHODS[method].structure, kind)
                key = (*same, *[*weights.values()][: 3 if kind == "relation" else 2])
                if key not in done:
                    done[key] = measure(loaded, method, step, kind, args.prompts, False)
                cells[method][kind] = done[key]
        shares[name] = {m: {k: c["right"] for k, c in row.items()} for m, row in cells.items()}
        args.out.mkdir(parents=True, exist_ok=True)
        contact_sheet(name, cells, args.prompts).save(args.out / f"quality-{name}.png")
        print(f"\n{name}\n{table(cells)}", file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps(shares, indent=2))
