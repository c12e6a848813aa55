"""The StructureDiffusion node."""

from typing import Any

from comfy_api.latest import io, ui

from ..binding.guidance.structure import MODES
from ..binding.host.conditioning import Conditioning
from ..binding.host.structure import apply_structure
from .sockets import CATEGORY


class StructureDiffusion(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        both = "Give the sampler both outputs."
        return io.Schema(
            node_id="SemBindStructure",
            display_name="StructureDiffusion",
            category=CATEGORY,
            description="Encodes each noun phrase apart. Nearly free, and its effect is small.",
            inputs=[
                io.Model.Input("model", tooltip="An SD1.5, SD2 or SDXL model."),
                io.Clip.Input("clip", tooltip="The same CLIP as for Encode Bindings."),
                io.Conditioning.Input("conditioning", tooltip="From Encode Bindings."),
                io.Combo.Input(
                    "mode",
                    options=list(MODES),
                    tooltip='auto takes conjunction for "A and B" prompts, and values otherwise.',
                ),
                io.Float.Input(
                    "strength",
                    default=1.0,
                    min=0.0,
                    max=2.0,
                    step=0.05,
                    tooltip="1 is the published method. 0 turns it off.",
                ),
            ],
            outputs=[io.Model.Output(tooltip=both), io.Conditioning.Output(tooltip=both)],
        )

    @classmethod
    def execute(
        cls, model: Any, clip: Any, conditioning: Conditioning, mode: str, strength: float
    ) -> io.NodeOutput:
        model, conditioning, text = apply_structure(model, clip, conditioning, mode, strength)
        return io.NodeOutput(model, conditioning, ui=ui.PreviewText(text))
