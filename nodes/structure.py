"""The StructureDiffusion node."""

from comfy_api.latest import io, ui

from ..binding.guidance.structure import MODES
from ..binding.host.types import Clip, Conditioning, Patcher
from ..binding.methods.structure import with_structure
from .reports import Audience, awaiting
from .sockets import CATEGORY
from .wording import facts_text


class StructureDiffusion(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindStructure",
            display_name="StructureDiffusion",
            category=CATEGORY,
            description="Encodes each phrase of the prompt by itself. Its effect is small.",
            inputs=[
                io.Model.Input("model", tooltip="An SD1.5, SD2, SDXL, Anima or Cosmos model."),
                io.Clip.Input("clip", tooltip="The same CLIP that encoded the prompt."),
                io.Conditioning.Input(
                    "conditioning", tooltip="From Bind Prompt or Encode Bindings."
                ),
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
            outputs=[
                io.Model.Output(tooltip="The same model. The sampler does not need it from here."),
                io.Conditioning.Output(tooltip="Use it as the sampler's positive."),
            ],
            not_idempotent=True,
        )

    @classmethod
    def execute(
        cls, model: Patcher, clip: Clip, conditioning: Conditioning, mode: str, strength: float
    ) -> io.NodeOutput:
        *outputs, phrases = with_structure(model, clip, conditioning, mode, strength, Audience())
        if phrases:
            return io.NodeOutput(*outputs, ui=awaiting(facts_text(phrases)))
        reason = "strength is 0" if strength == 0 else "the prompt has no noun phrases"
        return io.NodeOutput(*outputs, ui=ui.PreviewText(f"Nothing is changed: {reason}."))
