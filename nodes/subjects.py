"""The nodes that give a subject a LoRA or a mask, and that find its mask in a picture."""

from typing import Any

import torch
from comfy_api.latest import io, ui
from PIL import ImageColor
from torch import Tensor

from ..binding.errors import BindingError
from ..binding.host.lora.files import load_lora, lora_names
from ..binding.host.types import Conditioning, Patcher
from ..binding.methods.masks import subject_masks
from ..binding.methods.subjects import Option
from .region_map import COLOURS, NOBODY
from .sockets import CATEGORY, SubjectsType
from .wording import facts_text

NO_LORA = "none"


class SubjectOptions(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindSubject",
            display_name="Subject Options",
            category=CATEGORY,
            description="Gives one character of Bind Prompt a LoRA of its own, or a mask that "
            "fixes its region. Use one of these nodes for each character.",
            inputs=[
                io.String.Input(
                    "subject",
                    default="1",
                    tooltip="Its number in Bind Prompt, or words that only this subject has.",
                ),
                io.Combo.Input(
                    "lora_name",
                    options=[NO_LORA, *lora_names()],
                    tooltip="It counts only for this subject. Do not also load it with Load LoRA.",
                ),
                io.Float.Input(
                    "strength",
                    default=1.0,
                    min=-10.0,
                    max=10.0,
                    step=0.05,
                    tooltip="The LoRA's strength, as in Load LoRA.",
                ),
                io.Mask.Input(
                    "mask",
                    optional=True,
                    tooltip="Only if you want to fix the subject's region: white where it belongs.",
                ),
                SubjectsType.Input(
                    "subjects", optional=True, tooltip="Another Subject Options, to chain them."
                ),
            ],
            outputs=[
                SubjectsType.Output(
                    display_name="subjects", tooltip="For Bind Prompt, or the next of these nodes."
                )
            ],
        )

    @classmethod
    def execute(
        cls,
        subject: str,
        lora_name: str = NO_LORA,
        strength: float = 1.0,
        mask: Tensor | None = None,
        subjects: tuple[Option, ...] | None = None,
    ) -> io.NodeOutput:
        if mask is not None:
            masks = mask.reshape(-1, *mask.shape[-2:]).float().cpu().nan_to_num().clamp(0, 1)
            if (masks != (mask := masks[0])).any():
                raise BindingError(
                    f"Subject Options takes one mask, and got {len(masks)} that differ. If they "
                    "come from Subject Masks, give it one picture and name the subject there."
                )
        lora = None if lora_name == NO_LORA else load_lora(lora_name)
        return io.NodeOutput((*(subjects or ()), Option(subject, lora, strength, mask)))


class SubjectMasks(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindMasks",
            display_name="Subject Masks",
            category=CATEGORY,
            description="Finds each character of a picture and gives its mask, for inpainting "
            "and detailers.",
            inputs=[
                io.Model.Input("model", tooltip="The model that made or encoded the latent."),
                io.Conditioning.Input(
                    "conditioning", tooltip="From a Bind Prompt that describes the picture."
                ),
                io.Latent.Input("latent", tooltip="A sampler's result, or an encoded picture."),
                io.String.Input(
                    "subject",
                    default="",
                    tooltip="Its number in Bind Prompt, or words that only this subject has. "
                    "Leave it empty to get one mask for each subject.",
                ),
            ],
            outputs=[
                io.Mask.Output(display_name="mask", tooltip="White on the subject."),
                io.Image.Output(display_name="preview", tooltip="Each subject in its colour."),
            ],
        )

    @classmethod
    def execute(
        cls, model: Patcher, conditioning: Conditioning, latent: dict[str, Any], subject: str = ""
    ) -> io.NodeOutput:
        found = subject_masks(model, conditioning, latent["samples"], subject)
        masks = torch.stack([one.masks for one in found], 1)
        preview = _colour(NOBODY).repeat(len(masks), *masks.shape[2:], 1)
        for one in found:
            preview[one.masks.bool()] = _colour(COLOURS[(one.number - 1) % len(COLOURS)])
        return io.NodeOutput(masks.flatten(0, 1), preview, ui=ui.PreviewText(facts_text(found)))


def _colour(name: str) -> Tensor:
    return torch.tensor(ImageColor.getrgb(name)) / 255
