"""From a prompt to a conditioning with bindings."""

from typing import Any

from comfy_api.latest import io, ui

from ..binding.extract import EXTRACTORS, extract
from ..binding.host.conditioning import Conditioning, encode
from ..binding.spec import Spec, apply_edits, to_text
from .sockets import CATEGORY, SpecType


def _spec_outputs() -> list[Any]:
    return [
        SpecType.Output("spec", display_name="spec", tooltip="The prompt and its bindings."),
        io.String.Output("spec_text", display_name="text", tooltip="The bindings in text form."),
    ]


def _shown(spec: Spec) -> io.NodeOutput:
    text = to_text(spec)
    return io.NodeOutput(spec, text, ui=ui.PreviewText(text))


class ExtractBindings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindExtract",
            display_name="Extract Bindings",
            category=CATEGORY,
            description="Reads a prompt's objects, their attributes and their relations.",
            inputs=[
                io.String.Input(
                    "text",
                    multiline=True,
                    dynamic_prompts=True,
                    tooltip="The positive prompt, as you would type it into CLIP Text Encode.",
                ),
                io.Combo.Input(
                    "extractor",
                    options=list(EXTRACTORS),
                    tooltip="builtin reads English, offline, in a few milliseconds.",
                ),
            ],
            outputs=_spec_outputs(),
        )

    @classmethod
    def execute(cls, text: str, extractor: str) -> io.NodeOutput:
        return _shown(extract(text, extractor))


class EditBindings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindEdit",
            display_name="Edit Bindings",
            category=CATEGORY,
            description="Corrects the reading of a prompt.",
            inputs=[
                SpecType.Input("spec", tooltip="From Extract Bindings."),
                io.String.Input(
                    "edits",
                    multiline=True,
                    dynamic_prompts=False,
                    placeholder="bear: grey, fluffy\nbear > chasing > ball\n- ball: grey",
                    tooltip="One binding a line. Plain lines add; lines that start with - remove.",
                ),
            ],
            outputs=_spec_outputs(),
        )

    @classmethod
    def execute(cls, spec: Spec, edits: str) -> io.NodeOutput:
        return _shown(apply_edits(spec, edits))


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
                    tooltip="A conditioning that already holds this text. It gets the bindings.",
                ),
            ],
            outputs=[io.Conditioning.Output(tooltip="Use it as the sampler's positive.")],
        )

    @classmethod
    def execute(
        cls, clip: Any, spec: Spec, conditioning: Conditioning | None = None
    ) -> io.NodeOutput:
        return io.NodeOutput(encode(clip, spec, conditioning))
