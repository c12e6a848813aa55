"""Subject Options and Subject Masks on the characters' models, beside the host's own ways."""

import argparse
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import comfy.hooks
import comfy.sd
import comfy.utils
import nodes as host_nodes
import numpy as np
import torch
from safetensors.torch import load_file
from scipy.stats import binomtest
from torch import Tensor

from ...binding.extract import extract
from ...binding.host.lora.files import LoraFile
from ...binding.methods.masks import subject_masks
from ...binding.methods.regions import bind
from ...binding.methods.subjects import Option, bind_subjects
from ..ground import characters, faces, models
from ..ground.characters import FACES, FURS, Caption
from ..ground.figures import find_figures, judge
from ..ground.scenes import SIDE
from .methods import SAMPLING

BATCH = 15
REPORTED, TUNING = 0, 1000  # the first seed of each
FACE_SETS = ("same", "places", "overlap")
# From the model, the CLIP, the two LoRAs and the caption: the model, positive and negative.
Way = Callable[[Any, Any, list[LoraFile], Caption], tuple[Any, Any, Any]]


def _encoded(clip: Any, text: str = "") -> Any:
    return host_nodes.CLIPTextEncode().encode(clip, text)[0]


def subject_options(model: Any, clip: Any, files: list[LoraFile], caption: Caption) -> Any:
    options = [Option(str(number), file) for number, file in enumerate(files, 1)]
    return model, bind_subjects(clip, extract(str(caption)), 1.0, options)[0], _encoded(clip)


def stacked(model: Any, clip: Any, files: list[LoraFile], caption: Caption) -> Any:
    """Load LoRA twice, and Bind Prompt."""
    for file in files:
        model, clip = comfy.sd.load_lora_for_models(model, clip, file.tensors, 1.0, 1.0)
    return model, bind(clip, extract(str(caption)), 1.0)[0], _encoded(clip)


def hooks_in_halves(model: Any, clip: Any, files: list[LoraFile], caption: Caption) -> Any:
    """As Set CLIP Hooks and Cond Pair Set Props: each half has one LoRA and one's words."""
    sides: list[Any] = [[], []]
    for number, (file, who) in enumerate(zip(files, caption.characters, strict=True)):
        own = clip.clone()
        own.apply_hooks_to_conds = hooks = comfy.hooks.create_hook_lora(file.tensors, 1.0, 1.0)
        own.patcher.forced_hooks = hooks.clone()
        own.patcher.register_all_hook_patches(
            hooks, comfy.hooks.create_target_dict(comfy.hooks.EnumWeightTarget.Clip)
        )
        own.use_clip_schedule = True
        is_right = who.place == "right" if who.place else number == 1
        half = ((torch.arange(SIDE) >= SIDE // 2) == is_right).float().expand(1, SIDE, SIDE)
        pair = [_encoded(own, str(replace(who, place=None))), _encoded(own)]
        for side, more in zip(
            sides, comfy.hooks.set_conds_props(pair, 1.0, "default", half), strict=True
        ):
            side += more
    return model, *sides


WAYS: dict[str, Way] = {
    "Subject Options": subject_options,
    "stacked LoRAs": stacked,
    "hook LoRAs in halves": hooks_in_halves,
}


def two_of_a_noun(kind: str, count: int, tuning: bool) -> list[Caption]:
    rng, found = random.Random(f"faces {kind} {tuning}"), list[Caption]()
    while len(found) < count:
        caption = _named(characters.random_caption(rng, kind), [faces.NOUN] * 2)
        found += [caption] * (caption.is_reported != tuning)
    return found


def _named(caption: Caption, nouns: list[str]) -> Caption:
    pairs = zip(caption.characters, nouns, strict=True)
    return replace(caption, characters=tuple(replace(who, noun=noun) for who, noun in pairs))


def _sampled(
    model: Any, positive: Any, negative: Any, seed: int, start: Tensor, **sampling: Any
) -> Tensor:
    (latent,) = host_nodes.KSampler().sample(
        model,
        seed,
        positive=positive,
        negative=negative,
        latent_image={"samples": start},
        **SAMPLING | sampling,
    )
    return latent["samples"]


def _pictures(latent: Tensor) -> Any:
    return latent.movedim(1, -1).clamp(-1, 1).numpy()


@torch.inference_mode()
def faces_right(
    name: str,
    way: Way,
    prompts: list[Caption],
    first_seed: int,
    batch: int = BATCH,
    **sampling: Any,
) -> list[bool]:
    """Whether each picture has the two faces, each with its own hat and coat, and nothing else.

    With a `denoise`, the run starts from the figures at random places, with the old face.
    """
    model, clip, _ = models.load(name)
    files = [LoraFile(face, load_file(faces.path_of(name, face))) for face in FACES]
    found = []
    for seed, caption in enumerate(prompts, first_seed):
        rng = random.Random(seed)
        drawn = [
            characters.draw(characters.random_scene(rng, caption, False)) for _ in range(batch)
        ]
        start = torch.from_numpy(np.stack(drawn)).movedim(-1, 1) * ("denoise" in sampling)
        latent = _sampled(*way(model, clip, files, caption), seed, start, **sampling)
        wanted = _named(caption, [*FACES])
        found += [judge(picture, wanted, FURS | FACES)[0] for picture in _pictures(latent)]
    return found


@torch.inference_mode()
def overlaps(name: str, prompts: list[Caption], first_seed: int, batch: int = BATCH) -> list[float]:
    """Each mask's IoU with its figure, in those of Bind Prompt's pictures that are right."""
    model, clip, _ = models.load(name)
    found = []
    for seed, caption in enumerate(prompts, first_seed):
        positive, empty = (
            bind(clip, extract(str(caption)), 1.0)[0],
            torch.zeros(batch, 3, SIDE, SIDE),
        )
        latent = _sampled(model, positive, _encoded(clip), seed, empty)
        masks = torch.stack([one.masks for one in subject_masks(model, positive, latent, "")], 1)
        for picture, own in zip(_pictures(latent), masks.bool().numpy(), strict=True):
            if judge(picture, caption)[0]:
                figures = {figure.who: figure for figure in find_figures(picture)[0] if figure}
                scene = [figures[replace(who, place=None)] for who in caption.characters]
                true = np.stack(characters.visible(scene)) != "."
                found += ((own & true).sum((1, 2)) / (own | true).sum((1, 2))).tolist()
    return found


def _share(found: list[bool]) -> str:
    low, high = binomtest(sum(found), len(found)).proportion_ci(method="wilson")
    return f"{100 * np.mean(found):.0f} ({100 * low:.0f}-{100 * high:.0f})"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="dev.py bench characters", description=__doc__)
    parser.add_argument("part", choices=("faces", "masks"))
    names = [name for name, recipe in models.RECIPES.items() if recipe.world is characters]
    parser.add_argument("--models", nargs="+", choices=names, default=faces.MODELS)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=[*WAYS])
    parser.add_argument("--sets", nargs="+", choices=characters.SETS)
    parser.add_argument("--prompts", type=int, default=10, help=f"per cell; {BATCH} pictures each")
    parser.add_argument("--steps", type=int, default=SAMPLING["steps"])
    parser.add_argument("--cfg", type=float, default=SAMPLING["cfg"])
    parser.add_argument("--denoise", type=float, help="start from a picture")
    parser.add_argument("--tune", action="store_true", help="use other prompts and seeds")
    args = parser.parse_args(argv)
    comfy.utils.set_progress_bar_enabled(False)
    seed, sampling = TUNING if args.tune else REPORTED, {"steps": args.steps, "cfg": args.cfg}
    sampling |= {"denoise": args.denoise} if args.denoise else {}
    sets = args.sets or (FACE_SETS if args.part == "faces" else characters.SETS)
    print(f"| Model | | {' | '.join(sets)} |")
    for name in args.models:
        if args.part == "masks":
            each = [
                overlaps(name, characters.captions(k, args.prompts, args.tune), seed) for k in sets
            ]
            cells = [f"{np.mean(found):.2f} ({len(found)})" for found in each]
            print(f"| `{name}` | IoU (masks) | {' | '.join(cells)} |", flush=True)
            continue
        for way in args.ways:
            prompts = (two_of_a_noun(kind, args.prompts, args.tune) for kind in sets)
            cells = [_share(faces_right(name, WAYS[way], p, seed, **sampling)) for p in prompts]
            print(f"| `{name}` | {way} | {' | '.join(cells)} |", flush=True)
