"""The socket types, inputs and outputs that several nodes share."""

from typing import Any

from comfy_api.latest import io, ui

from ..binding.spec import Spec, to_text

CATEGORY = "semantic binding"
SpecType = io.Custom("SEMBIND_SPEC")
SubjectsType = io.Custom("SEMBIND_SUBJECTS")
SettingsType = io.Custom("SEMBIND_SETTINGS")


def prompt_input() -> Any:
    tooltip = "The positive prompt, as you would type it into CLIP Text Encode."
    return io.String.Input("text", multiline=True, dynamic_prompts=True, tooltip=tooltip)


def spec_outputs() -> list[Any]:
    return [
        SpecType.Output(display_name="spec", tooltip="The prompt and its bindings."),
        io.String.Output("spec_text", display_name="text", tooltip="The bindings in text form."),
    ]


def shown(spec: Spec) -> io.NodeOutput:
    """The values for `spec_outputs`, with the text form shown in the node."""
    text = to_text(spec)
    return io.NodeOutput(spec, text, ui=ui.PreviewText(text))
