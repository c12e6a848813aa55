"""The two nodes that go round any LLM node."""

from comfy_api.latest import io, ui

from ..binding.extract import from_reply, instruction
from .sockets import CATEGORY, prompt_input, shown, spec_outputs


class LLMPrompt(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindLLMPrompt",
            display_name="Bindings: LLM Prompt",
            category=CATEGORY,
            description="Writes an instruction that asks any LLM node for a prompt's bindings.",
            is_output_node=True,  # so that it can be run alone
            inputs=[prompt_input()],
            outputs=[
                io.String.Output("instruction", display_name="instruction", tooltip="For the LLM."),
                io.String.Output(
                    "prompt", display_name="text", tooltip="For From LLM, wildcards resolved."
                ),
            ],
        )

    @classmethod
    def execute(cls, text: str) -> io.NodeOutput:
        asked = instruction(text)
        return io.NodeOutput(asked, text, ui=ui.PreviewText(asked))


class FromLLM(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindFromLLM",
            display_name="Bindings: From LLM",
            category=CATEGORY,
            description="Finds the bindings that an LLM lists in the words of the prompt.",
            is_output_node=True,
            inputs=[
                io.String.Input(
                    "text",
                    multiline=True,
                    dynamic_prompts=False,
                    tooltip="The text from LLM Prompt.",
                ),
                io.String.Input(
                    "reply",
                    multiline=True,
                    dynamic_prompts=False,
                    tooltip="The LLM's reply to the instruction, connected or pasted.",
                ),
            ],
            outputs=spec_outputs(),
        )

    @classmethod
    def execute(cls, text: str, reply: str) -> io.NodeOutput:
        return shown(from_reply(text, reply))
