"""The operations of whole runs at full size, counted on the meta device."""

import sys
from dataclasses import asdict, replace
from typing import Any

import torch

from ...binding.host.types import Conditioning
from ..random_models import build
from ..weightless import META, on_meta, weightless
from .regions import Row, larger_scenes, usual_scene, with_presets
from .scenes import MODELS, Scene


def _counted(scene: Scene, model: Any, positive: Conditioning) -> int:
    with weightless() as counter:
        scene.sample(model, positive)
    return counter.operations


def _row(scene: Scene, model: Any, presets: tuple[str, ...] = ()) -> Row:
    step = _counted(replace(scene, steps=1), model, scene.positive)
    plain, regions = scene.steps * step, _counted(scene, model, scene.bound)
    row = asdict(scene) | {"plain_tflop": plain / 1e12, "regions": regions / plain}
    guided, updates = with_presets(model, presets)
    for name in presets:
        total = _counted(scene, guided[name], scene.bound)
        with_negative = step * (2 if scene.cfg == 1 else 1)
        row[name] = total / plain
        row["update_vs_step"] = (total - regions) / updates[name] / with_negative
    print(row, file=sys.stderr)
    return row


@torch.inference_mode()
def operations(models: list[str]) -> list[Row]:
    rows = []
    for name in models:
        model = build(*MODELS[name][:2], dtype=torch.bfloat16, device=META)
        model.set_model_unet_function_wrapper(on_meta)
        rows.append(_row(usual_scene(name), model, ("fast", "balanced")))
        rows += [_row(scene, model) for scene in larger_scenes(name)]
    return rows
