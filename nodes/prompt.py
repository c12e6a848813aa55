"""Bind Prompt: Extract, Edit and Encode in one node, with regions."""

from comfy_api.latest import io

from ..binding.extract import extract
from ..binding.host.types import Clip, Conditioning
from ..binding.methods.regions import NoRegions
from ..binding.methods.subjects import Option, bind_subjects
from ..binding.spec import apply_edits
from .reports import Audience, prompt_ui
from .sockets import CATEGORY, SpecType, SubjectsType, prompt_input


class BindPrompt(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindPrompt",
            display_name="Bind Prompt",
            category=CATEGORY,
            description="Use it in place of the positive CLIP Text Encode. Each character's words "
            "then count in that character's own region of the picture.",
            inputs=[
                io.Clip.Input("clip", tooltip="The model's text encoder."),
                prompt_input(),
                io.Float.Input(
                    "strength",
                    default=1.0,
                    min=0.0,
                    max=2.0,
                    step=0.05,
                    tooltip="How firmly each subject's words keep to its region. Lower it if "
                    "pictures turn stiff. At 0 this node is CLIP Text Encode.",
                ),
                io.String.Input(
                    "edits",
                    multiline=True,
                    dynamic_prompts=False,
                    default="",
                    placeholder="Corrections, if the prompt is misread:\n"
                    "[subject] woman: red dress\n[place] woman: left",
                    tooltip="One correction a line. Leave it empty if the reading is right.",
                ),
                io.Conditioning.Input(
                    "conditioning",
                    optional=True,
                    tooltip="Only if another node must encode the text, such as an edit model's "
                    "encoder. Connect its result, and give both nodes the same text.",
                ),
                SubjectsType.Input(
                    "subjects",
                    optional=True,
                    tooltip="From Subject Options: a LoRA or a mask for each character.",
                ),
            ],
            outputs=[
                io.Conditioning.Output(tooltip="Use it as the sampler's positive."),
                SpecType.Output(display_name="spec", tooltip="The prompt as it was read."),
            ],
            not_idempotent=True,
        )

    @classmethod
    def execute(
        cls,
        clip: Clip,
        text: str,
        strength: float = 1.0,
        edits: str = "",
        conditioning: Conditioning | None = None,
        subjects: tuple[Option, ...] | None = None,
    ) -> io.NodeOutput:
        spec = apply_edits(extract(text), edits)
        encoded, facts = bind_subjects(
            clip, spec, strength, subjects or (), conditioning, Audience()
        )
        is_stock = any(isinstance(fact, NoRegions) for fact in facts)
        return io.NodeOutput(encoded, spec, ui=prompt_ui(spec, edits, facts, awaits=not is_stock))
