"""From a prompt to a conditioning with bindings."""

from pathlib import Path

import folder_paths
from comfy_api.latest import io

from ..binding.extract import EXTRACTORS, extract
from ..binding.host.types import Clip, Conditioning
from ..binding.methods.regions import offer
from ..binding.spec import Spec, apply_edits, to_text
from .sockets import CATEGORY, SpecType, prompt_input, shown, spec_outputs


class ExtractBindings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindExtract",
            display_name="Extract Bindings",
            category=CATEGORY,
            description="Reads a prompt's objects, their attributes and their relations.",
            is_output_node=True,  # so that it can be run alone, and shows a cached result too
            inputs=[
                prompt_input(),
                io.Combo.Input(
                    "extractor",
                    options=list(EXTRACTORS),
                    tooltip="builtin reads English and Chinese offline. stanza is "
                    "StructureDiffusion's parser. It needs `pip install stanza`, run with "
                    "ComfyUI's Python, and downloads its models on first use.",
                ),
            ],
            outputs=spec_outputs(),
        )

    @classmethod
    def execute(cls, text: str, extractor: str) -> io.NodeOutput:
        stanza_folder = Path(folder_paths.models_dir, "stanza") if extractor == "stanza" else None
        return shown(extract(text, stanza_folder))


class EditBindings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindEdit",
            display_name="Edit Bindings",
            category=CATEGORY,
            description="Corrects the reading of a prompt, by clicking words or in text.",
            is_output_node=True,
            inputs=[
                SpecType.Input("spec", tooltip="From Extract Bindings."),
                io.String.Input(
                    "edits",
                    multiline=True,
                    dynamic_prompts=False,
                    placeholder="[subject] woman: red dress\nbear: grey, fluffy\n- ball: grey",
                    tooltip="One correction a line. The editor writes them, or you can.",
                ),
            ],
            outputs=spec_outputs(),
        )

    @classmethod
    def execute(cls, spec: Spec, edits: str) -> io.NodeOutput:
        edited = apply_edits(spec, edits)
        text = to_text(edited)
        source = {
            "prompt": spec.prompt,
            "bindings": to_text(spec),
            "notes": spec.notes,
            "edits": edits,
        }
        return io.NodeOutput(edited, text, ui={"text": [text], "source": [source]})


class EncodeBindings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindEncode",
            display_name="Encode Bindings",
            category=CATEGORY,
            description="Encodes the prompt as CLIP Text Encode does, and attaches its bindings.",
            inputs=[
                io.Clip.Input("clip", tooltip="The model's text encoder."),
                SpecType.Input("spec", tooltip="From Extract Bindings or Edit Bindings."),
                io.Conditioning.Input(
                    "conditioning",
                    optional=True,
                    tooltip="Only if another node must encode the text, such as an edit model's "
                    "encoder: its result.",
                ),
            ],
            outputs=[io.Conditioning.Output(tooltip="Use it as the sampler's positive.")],
        )

    @classmethod
    def execute(
        cls, clip: Clip, spec: Spec, conditioning: Conditioning | None = None
    ) -> io.NodeOutput:
        return io.NodeOutput(offer(clip, spec, conditioning))
