"""Plain beside Bind Prompt, from a proving-ground model on a real ComfyUI server."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .ground import characters
from .ground.worlds import Caption, verdict, world_of
from .server import Server, ServerError, serve
from .workflow import load_prompt

WORKFLOW = Path(__file__).parent / "ground" / "workflows" / "characters.json"
METHODS = {"plain": "Plain picture", "guided": "Guided picture"}  # by their nodes' titles
_NODES = {"plain": "CLIP Text Encode", "guided": "Bind Prompt"}
PROMPTS, PER_PROMPT = 20, 10
_EXAMPLE = "a cat wearing a red hat and a blue coat, and a dog wearing a green hat and a white coat"
_ROWS, _COLUMNS, _CELL, _GAP, _LINE = 4, 6, 64, 6, 26

Row = tuple[Caption, dict[str, list[Image.Image]]]


def generate(server: Server, prompts: list[Caption], model: str) -> list[Row]:
    """Each prompt has its own seed, which plain and guided share."""
    prompt = load_prompt(WORKFLOW, server.get("/object_info").json())
    prompt["SemBindGroundLoader"]["inputs"]["name"] = model
    prompt["EmptyLatentImage"]["inputs"]["batch_size"] = PER_PROMPT
    jobs = []
    for seed, caption in enumerate(prompts):
        for encoder, sampler in (
            ("Positive", "Plain sampler"),
            ("SemBindPrompt", "Guided sampler"),
        ):
            prompt[encoder]["inputs"]["text"] = str(caption)
            prompt[sampler]["inputs"]["seed"] = seed
        jobs.append(server.queue(prompt))
    rows = []
    for number, (caption, job) in enumerate(zip(prompts, jobs, strict=True), 1):
        outputs = server.result(job)
        rows.append((caption, {name: server.images(outputs[n]) for name, n in METHODS.items()}))
        print(f"{number}/{len(prompts)} {caption}", file=sys.stderr)
    return rows


def shows(image: Image.Image, caption: Caption) -> bool:
    return verdict(np.asarray(image) / 127.5 - 1, caption)[0]


def share_right(rows: list[Row], method: str) -> float:
    verdicts = [shows(image, caption) for caption, images in rows for image in images[method]]
    return sum(verdicts) / len(verdicts)


def comparison(rows: list[Row], summary: dict[str, float], model: str) -> Image.Image:
    """The first pictures of the first prompts, not a selection. A bar gives the judge's verdict."""
    half, pitch = _COLUMNS * (_CELL + _GAP) + 4 * _GAP, _LINE + _CELL + 2 * _GAP
    sheet = Image.new("RGB", (2 * half, _ROWS * pitch + 3 * _LINE), "white")
    draw, large, small = (
        ImageDraw.Draw(sheet),
        ImageFont.load_default(20),
        ImageFont.load_default(14),
    )
    for side, method in enumerate(METHODS):
        left = side * half + 2 * _GAP
        draw.text((left, _GAP), f"{_NODES[method]}: {summary[method]:.0%} right", "black", large)
        for row, (caption, images) in enumerate(rows[:_ROWS]):
            top = row * pitch + 2 * _LINE + _GAP
            if not side:
                draw.text((left, top - 20), str(caption), "black", small)
            for column, image in enumerate(images[method][:_COLUMNS]):
                x = left + column * (_CELL + _GAP)
                sheet.paste(image.resize((_CELL, _CELL), Image.Resampling.NEAREST), (x, top))
                colour = "#1a9850" if shows(image, caption) else "#d73027"
                draw.rectangle((x, top + _CELL + 2, x + _CELL - 1, top + _CELL + 6), colour)
    footer = f"Green bar: right. Same seeds. Tiny test model ({model}), not Stable Diffusion."
    draw.text((2 * _GAP, sheet.height - _LINE), footer, "#555555", small)
    return sheet


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="dev.py demo", description=__doc__)
    parser.add_argument("--prompt", help=f'such as "{_EXAMPLE}"')
    parser.add_argument("--out", type=Path, default=Path("demo-output"), metavar="DIR")
    parser.add_argument("--serve", action="store_true", help="leave the UI up, on loopback")
    models = sorted(path.stem for path in WORKFLOW.parents[1].glob("weights/*.safetensors"))
    parser.add_argument("--model", choices=models, help="default: a UNet that knows the prompt")
    args = parser.parse_args(argv)
    is_shapes = args.prompt and not any(noun in args.prompt.lower() for noun in characters.FURS)
    args.model = args.model or ("unet_grounded" if is_shapes else "characters_unet")
    world = world_of(args.model)
    try:
        own = [] if args.prompt is None else [world.Caption.parse(args.prompt)] * _ROWS
        args.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    prompts = own or world.captions(world.SETS[0], PROMPTS, tuning=False)
    print("Starting ComfyUI", file=sys.stderr)
    try:
        with serve() as server:
            rows = generate(server, prompts, args.model)
            summary = {method: share_right(rows, method) for method in METHODS}
            comparison(rows, summary, args.model).save(args.out / "comparison.png")
            details = {"pictures": len(rows) * PER_PROMPT, "model": args.model}
            (args.out / "summary.json").write_text(json.dumps(summary | details, indent=2) + "\n")
            shares = ", ".join(f"{method} {share:.1%}" for method, share in summary.items())
            print(f"Right: {shares}. See {args.out / 'comparison.png'}", flush=True)
            if args.serve:
                print(f"Open {server.url} and drop {WORKFLOW} on it. Ctrl+C stops.", flush=True)
                server.process.wait()
    except ServerError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
