"""The nodes that guide sampling."""

from typing import Any

import comfy.samplers
import nodes as host_nodes
from comfy_api.latest import io, ui

from ..binding.guidance.presets import PRESETS, Settings
from ..binding.host.sampling.method import Report, Request
from ..binding.host.types import Patcher
from ..binding.methods.rbind import with_rbind
from ..binding.methods.rbind_facts import Guided
from .plot import plot_losses
from .reports import Audience, awaiting
from .sockets import CATEGORY, SettingsType
from .wording import report_text


class _OwnRun(Audience):
    """R-Bind KSampler returns its report, so it keeps it."""

    text = "Not guided: the run has no steps."
    report = Report()

    def show(self, report: Report, request: Request) -> None:
        self.report, self.text = report, report_text(report, request)


def _rbind_inputs() -> list[Any]:
    return [
        io.Combo.Input(
            "preset",
            options=list(PRESETS),
            tooltip="balanced adds regions and up to six corrections, and fast up to two. best "
            "also picks among 12 start noises, so the layout changes. paper is the published "
            "algorithm.",
        ),
        io.Float.Input(
            "strength",
            default=1.0,
            min=0.0,
            max=10.0,
            step=0.05,
            tooltip="How far each correction moves the picture. Lower it if pictures turn harsh. "
            "0 turns this node's guidance off.",
        ),
        SettingsType.Input("settings", optional=True, tooltip="From an R-Bind Settings node."),
    ]


def _ksampler_inputs() -> list[Any]:
    stock = comfy.samplers.KSampler
    return [
        io.Model.Input("model", tooltip="The model to sample with."),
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
            tooltip="How closely to follow the prompt, as in the KSampler.",
        ),
        io.Combo.Input("sampler_name", options=stock.SAMPLERS, tooltip="The sampling algorithm."),
        io.Combo.Input("scheduler", options=stock.SCHEDULERS, tooltip="How the noise falls."),
        io.Conditioning.Input("positive", tooltip="From Bind Prompt or Encode Bindings."),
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
            description="Brings R-Bind to another sampler node, such as SamplerCustomAdvanced.",
            inputs=[_ksampler_inputs()[0], *_rbind_inputs()],
            outputs=[io.Model.Output(tooltip="Connect it to a sampler or guider node.")],
            not_idempotent=True,
        )

    @classmethod
    def execute(
        cls, model: Patcher, preset: str, strength: float, settings: Settings | None = None
    ) -> io.NodeOutput:
        model = with_rbind(model, PRESETS[preset], strength, settings or Settings(), Audience())
        return io.NodeOutput(model, ui=awaiting())


class RBindKSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindKSampler",
            display_name="R-Bind KSampler",
            category=CATEGORY,
            description="A KSampler that also nudges the picture towards the prompt's colours, "
            "directions and counts. It takes longer.",
            inputs=[*_ksampler_inputs(), *_rbind_inputs()],
            outputs=[
                io.Latent.Output(tooltip="The denoised latent."),
                io.String.Output(
                    display_name="report", tooltip="What was guided and what was not."
                ),
                io.Image.Output(
                    display_name="loss_plot", tooltip="How far the picture was from each aim."
                ),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: Patcher,
        preset: str,
        strength: float,
        settings: Settings | None = None,
        **stock: Any,
    ) -> io.NodeOutput:
        own, settings = _OwnRun(), settings or Settings()
        model = with_rbind(model, PRESETS[preset], strength, settings, own, needs_bindings=True)
        (latent,) = host_nodes.KSampler().sample(model, **stock)
        plot = plot_losses([row for fact in own.report.find(Guided) for row in fact.losses])
        return io.NodeOutput(latent, own.text, plot, ui=ui.PreviewText(own.text))
