"""Random LoRA files for the tiny models, under the names that trainers give their layers."""

from functools import cache

import comfy.lora
import comfy.sd
import torch
from hosted import inputs, plain
from semantic_binding.binding.host.lora.files import LoraFile, weight_of
from semantic_binding.binding.methods.subjects import Option, bind_subjects
from semantic_binding.binding.spec import Spec, apply_edits
from semantic_binding.nodes.reports import Audience
from test_regions import PROMPT, SUBJECTS
from tiny import tiny_clip, tiny_model

RANK = 2
ONE = "[subject] cube: a red cube"


def layers_of(module, names, wanted):
    """Per wanted name, the shape of the weight, or of its stretch, that the host gives it to."""
    shapes = {key: [*weight.shape] for key, weight in module.state_dict().items()}
    modules, found = dict(module.named_modules()), {}
    for name, target in names.items():
        key = weight_of(target)
        layer = modules.get(key.removesuffix(".weight"))
        if wanted(name) and (hasattr(layer, "in_features") or isinstance(layer, torch.nn.Conv2d)):
            shape = shapes[key].copy()
            if not isinstance(target, str) and target[1]:
                axis, start, length = target[1]
                if start + length > shape[axis]:  # the host's names assume no grouped queries
                    continue
                shape[axis] = length
            found.setdefault(target, (name, shape))
    return dict(found.values())


@cache
def model_layers(family, layout):
    """kohya joins the host's own names with underscores. diffusers keeps q, k and v apart."""
    model = tiny_model(family).model
    names = comfy.lora.model_lora_keys_unet(model, {})
    wanted = ("lora_unet_",) if layout == "kohya" else ("unet.", "transformer.")
    found = layers_of(model, names, lambda name: name.startswith(wanted))
    return found or layers_of(model, names, lambda name: name.startswith("diffusion_model."))


@cache
def text_layers(family, layout):
    encoders = tiny_clip(family).cond_stage_model
    names = comfy.lora.model_lora_keys_clip(encoders, {})
    wanted = "lora_te" if layout == "kohya" else "text_encoder"
    return layers_of(encoders, names, lambda name: name.startswith(wanted) and "visual" not in name)


def tensors_for(layers, layout="kohya", seed=0):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    down, up = ("lora_down", "lora_up") if layout == "kohya" else ("lora_A", "lora_B")
    for name, (rows, *rest) in layers.items():
        first = torch.randn(RANK, *rest, generator=generator)
        second = torch.randn(rows, RANK, *[1] * (len(rest) - 1), generator=generator)
        tensors[f"{name}.{down}.weight"] = first * first[0].numel() ** -0.5
        tensors[f"{name}.{up}.weight"] = second * 0.1
        tensors |= {f"{name}.alpha": torch.tensor(1.5)} if layout == "kohya" else {}
    return tensors


def lora_for(family, layout="kohya", seed=0, text=True, only=lambda _: True):
    layers = model_layers(family, layout) | (text_layers(family, layout) if text else {})
    layers = {name: shape for name, shape in layers.items() if only(name)}
    return LoraFile(f"lora{seed}.safetensors", tensors_for(layers, layout, seed))


def two(family, **more):
    return [Option(name, lora_for(family, seed=i, **more)) for i, name in enumerate(["cube", "2"])]


@torch.inference_mode()
def bound(family, options, edits=SUBJECTS, strength=1.0, clip=None, annotate=None):
    spec, clip = apply_edits(Spec(PROMPT), edits), clip or tiny_clip(family)
    return bind_subjects(clip, spec, strength, options, annotate, Audience())[0]


def arguments(family, options, edits=SUBJECTS, size=(10, 14), **changes):
    """The KSampler's inputs. The negative is encoded without any LoRA."""
    given = inputs(family, size, steps=1, negative=plain(tiny_clip(family), "blurry"))
    return given | {"positive": bound(family, options, edits)} | changes


@torch.inference_mode()
def with_stock_loader(family, files, strength=1.0, edits=SUBJECTS, options=()):
    model, clip = tiny_model(family), tiny_clip(family)
    for file in files if isinstance(files, list) else [files]:
        model, clip = comfy.sd.load_lora_for_models(model, clip, file.tensors, strength, strength)
    return arguments(family, (), model=model, positive=bound(family, options, edits, clip=clip))


def half(size):
    """A mask of the left half."""
    return (torch.arange(size[1]) < size[1] / 2).float().expand(size)
