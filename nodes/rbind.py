"""The nodes that guide sampling."""

from typing import Any

import comfy.samplers
from comfy_api.latest import io, ui

from ..binding.guidance.presets import PRESETS, Settings
from ..binding.host.ksampler import sample
from ..binding.host.rbind import patch_model
from .plot import plot_losses
from .sockets import CATEGORY, SettingsType


def _rbind_inputs() -> list[Any]:
    return [
        io.Combo.Input(
            "preset",
            options=list(PRESETS),
            tooltip="balanced leaves out steps too late to change the layout. fast makes a quarter "
            "of the updates. paper is the published algorithm.",
        ),
        io.Float.Input(
            "strength",
            default=1.0,
            min=0.0,
            max=10.0,
            step=0.05,
            tooltip="Multiplies the size of each update. 0 turns guidance off.",
        ),
        SettingsType.Input("settings", optional=True, tooltip="Overrides from R-Bind Settings."),
    ]


def _ksampler_inputs() -> list[Any]:
    stock = comfy.samplers.KSampler
    return [
        io.Model.Input(
            "model", tooltip="Stable Diffusion, Flux, Chroma, Z-Image, Qwen-Image or Krea 2."
        ),
        io.Int.Input(
            "seed",
            default=0,
            min=0,
            max=2**64 - 1,
            control_after_generate=True,
            tooltip="Picks the noise.",
        ),
        io.Int.Input(
            "steps", default=20, min=1, max=10000, tooltip="The number of denoising steps."
        ),
        io.Float.Input(
            "cfg",
            default=8.0,
            min=0.0,
            max=100.0,
            step=0.1,
            round=0.01,
            tooltip="Classifier-free guidance scale.",
        ),
        io.Combo.Input("sampler_name", options=stock.SAMPLERS, tooltip="The sampling algorithm."),
        io.Combo.Input("scheduler", options=stock.SCHEDULERS, tooltip="How the noise falls."),
        io.Conditioning.Input("positive", tooltip="From Encode Bindings."),
        io.Conditioning.Input("negative", tooltip="What to avoid. It is never guided."),
        io.Latent.Input("latent_image", tooltip="The latent to denoise."),
        io.Float.Input(
            "denoise",
            default=1.0,
            min=0.0,
            max=1.0,
            step=0.01,
            tooltip="Below 1, keeps some of the latent.",
        ),
    ]


class ApplyRBind(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindRBind",
            display_name="Apply R-Bind",
            category=CATEGORY,
            description="Makes any sampler node guide towards the bindings in its positive.",
            inputs=[_ksampler_inputs()[0], *_rbind_inputs()],
            outputs=[io.Model.Output(tooltip="Connect it to a sampler or guider node.")],
        )

    @classmethod
    def execute(
        cls, model: Any, preset: str, strength: float, settings: Settings | None = None
    ) -> io.NodeOutput:
        return io.NodeOutput(patch_model(model, PRESETS[preset], strength, settings or Settings()))


class RBindKSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindKSampler",
            display_name="R-Bind KSampler",
            category=CATEGORY,
            description="The KSampler, guided so that attributes land on the right objects.",
            inputs=[*_ksampler_inputs(), *_rbind_inputs()],
            outputs=[
                io.Latent.Output(tooltip="The denoised latent."),
                io.String.Output(
                    display_name="report", tooltip="What was guided and what was not."
                ),
                io.Image.Output(display_name="loss_plot", tooltip="Each loss over the steps."),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        preset: str,
        strength: float,
        settings: Settings | None = None,
        **stock: Any,
    ) -> io.NodeOutput:
        latent, report = sample(model, PRESETS[preset], strength, settings or Settings(), stock)
        text = str(report)
        return io.NodeOutput(latent, text, plot_losses(report.losses), ui=ui.PreviewText(text))
