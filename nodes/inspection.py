"""The node that shows where each word looks."""

from typing import Any

import torch
from comfy_api.latest import io, ui
from torch import Tensor

from ..binding.errors import BindingError
from ..binding.host.types import Conditioning, Patcher
from ..binding.methods.inspection import inspect
from .heatmaps import contact_sheet
from .sockets import CATEGORY
from .wording import facts_text


class InspectBindings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindInspect",
            display_name="Inspect Bindings",
            category=CATEGORY,
            description="Shows where the model looks for each word of a picture's bindings.",
            inputs=[
                io.Model.Input("model", tooltip="The model that made the latent."),
                io.Conditioning.Input("conditioning", tooltip="From Encode Bindings."),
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
        lines = [] if any(readings) else ["There is nothing to bind."]
        lines += facts_text(facts).splitlines()
        aspect, sheets = samples.shape[-1] / samples.shape[-2], []
        for number, row in enumerate(readings):
            sheets.append(contact_sheet(row, None if image is None else image[number], aspect))
            lines += [f"Image {number + 1}"] if row else []
            lines += [
                f"{r.score:6.2f}  {r.label}{f' ({r.remark})' if r.remark else ''}" for r in row
            ]
        text = "\n".join(lines)
        return io.NodeOutput(torch.stack(sheets), text, ui=ui.PreviewText(text))
