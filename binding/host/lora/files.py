"""A LoRA's file, as the host reads it, and its part for the text encoder."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import comfy.lora
import comfy.lora_convert
import comfy.utils
import folder_paths
from torch import Tensor

from ...errors import BindingError
from ..types import Clip

Patches = dict[Any, Any]  # by the host's name for a weight, or for a stretch of one


@dataclass(frozen=True, eq=False)
class LoraFile:
    name: str
    tensors: Mapping[str, Tensor]

    def __deepcopy__(self, _: object) -> "LoraFile":
        return self

    def take(self, names: Mapping[str, Any], weights: Iterable[str]) -> tuple[Patches, "LoraFile"]:
        """The patches for those of the host's weights that exist, and the rest of the file."""
        known = set(weights)
        names = {name: to for name, to in names.items() if weight_of(to) in known}
        rest = {key: tensor for key, tensor in self.tensors.items() if not _is_for(key, names)}
        # The host makes a patch of any setting in the file, whichever model it is for.
        tensors = {key: x for key, x in self.tensors.items() if not key.endswith(".config")}
        return comfy.lora.load_lora(tensors, names, False), replace(self, tensors=rest)

    def for_text(self, clip: Clip) -> tuple[Patches, "LoraFile"]:
        encoders = clip.cond_stage_model
        return self.take(comfy.lora.model_lora_keys_clip(encoders, {}), encoders.state_dict())

    def for_model(self, model: Any) -> tuple[Patches, "LoraFile"]:
        return self.take(comfy.lora.model_lora_keys_unet(model, {}), model.state_dict())


def lora_names() -> list[str]:
    return folder_paths.get_filename_list("loras")


def load_lora(name: str) -> LoraFile:
    path = folder_paths.get_full_path_or_raise("loras", name)
    try:
        tensors = comfy.utils.load_torch_file(path, safe_load=True)
    except Exception as error:
        raise BindingError(f"{name} is damaged, or is not a LoRA. Download it again.") from error
    return LoraFile(name, comfy.lora_convert.convert_lora(tensors))


def clip_with(clip: Clip, loras: Iterable[tuple[Patches, float]]) -> Clip:
    """The same CLIP, if no LoRA has a part for it."""
    for patches, strength in loras:
        if patches and strength:
            clip = clip.clone()
            clip.add_patches(patches, strength)
    return clip


def weight_of(target: Any) -> str:
    return target if isinstance(target, str) else target[0]


def _is_for(key: str, names: Mapping[str, Any]) -> bool:
    """A key is a layer's name and an ending such as ".lora_B.weight" or "_lora.up.weight"."""
    stems = (key.rsplit(".", count)[0] for count in (1, 2, 3))
    return any(stem in names or stem.removesuffix("_lora") in names for stem in stems)
