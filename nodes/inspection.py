"""The node that shows where each word looks."""

from typing import Any

from comfy_api.latest import io, ui
from torch import Tensor

from ..binding.errors import BindingError
from ..binding.host.types import Conditioning, Patcher
from ..binding.methods.inspection import inspect
from .heatmaps import contact_sheets
from .sockets import CATEGORY
from .wording import facts_text
from .wording.inspection import scores_text


class InspectBindings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindInspect",
            display_name="Inspect Bindings",
            category=CATEGORY,
            description="Shows where the model looks for each word of a picture's bindings.",
            is_output_node=True,
            inputs=[
                io.Model.Input("model", tooltip="The model that made the latent."),
                io.Conditioning.Input(
                    "conditioning", tooltip="From Bind Prompt or Encode Bindings."
                ),
                io.Latent.Input("latent", tooltip="A finished latent, from any sampler."),
                io.Image.Input("image", optional=True, tooltip="The decoded latent, to draw over."),
            ],
            outputs=[
                io.Image.Output(display_name="heatmaps", tooltip="One sheet per image."),
                io.String.Output(display_name="report", tooltip="A score per binding and image."),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: Patcher,
        conditioning: Conditioning,
        latent: dict[str, Any],
        image: Tensor | None = None,
    ) -> io.NodeOutput:
        samples = latent["samples"]
        if image is not None and len(image) != len(samples):
            raise BindingError(
                f"There are {len(samples)} latents and {len(image)} images. Connect the images "
                "decoded from this latent, or none."
            )
        readings, facts = inspect(model, conditioning, samples)
        sheets = contact_sheets(readings, image, samples.shape[-1] / samples.shape[-2])
        text = "\n".join(filter(None, [facts_text(facts), scores_text(readings)]))
        return io.NodeOutput(sheets, text, ui=ui.PreviewImage(sheets).as_dict() | {"text": [text]})
