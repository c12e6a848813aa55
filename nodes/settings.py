"""The node that overrides a preset."""

from typing import Any, get_args

from comfy_api.latest import io

from ..binding.errors import BindingError
from ..binding.guidance.presets import Settings
from ..binding.guidance.step import Step, StepRule
from ..binding.guidance.terms import TERMS, Term
from .sockets import CATEGORY, SettingsType

_LEADING = 4  # weights that stand first in stored workflows; those of later terms go last


def _weights(terms: tuple[type[Term], ...], **options: bool) -> list[Any]:
    limits = {"default": 1.0, "min": 0.0, "max": 10.0, "step": 0.05}
    return [
        io.Float.Input(f"{term.name}_weight", tooltip=term.purpose, **limits, **options)
        for term in terms
    ]


class RBindSettings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindSettings",
            display_name="R-Bind Settings",
            category=CATEGORY,
            description="Overrides parts of an R-Bind preset. As it comes, it changes nothing.",
            inputs=[
                *_weights(TERMS[:_LEADING]),
                io.Float.Input(
                    "window",
                    default=0.0,
                    min=0.0,
                    max=1.0,
                    step=0.05,
                    tooltip="The share of steps to guide, from the first. 0 keeps the preset's.",
                ),
                io.Int.Input(
                    "updates",
                    default=0,
                    min=0,
                    max=50,
                    tooltip="Updates per guided step. 0 keeps the preset's.",
                ),
                io.Float.Input(
                    "step",
                    default=0.0,
                    min=0.0,
                    max=1000.0,
                    step=0.1,
                    tooltip="An update's size, by step_rule. 0 keeps the model's size and rule.",
                ),
                io.Combo.Input(
                    "step_rule",
                    options=list(get_args(StepRule)),
                    tooltip="gradient: step multiplies the gradient (the paper uses 6 to 8). "
                    "length: step is the update's length in noise deviations (try 1).",
                ),
                io.String.Input(
                    "layers",
                    default="",
                    tooltip="Whose attention to read, such as input.7-8, output.3-5 on a UNet or "
                    "block.5-12 on a transformer. Empty keeps the model's.",
                ),
                io.Int.Input(
                    "noise_candidates",
                    default=0,
                    min=0,
                    max=64,
                    tooltip="How many start noises to score, keeping the best. 1 always keeps the "
                    "seed's own. 0 keeps the preset's number.",
                ),
                *_weights(TERMS[_LEADING:], optional=True),
            ],
            outputs=[SettingsType.Output(display_name="settings", tooltip="For an R-Bind node.")],
        )

    @classmethod
    def execute(
        cls,
        window: float,
        updates: int,
        step: float,
        step_rule: StepRule,
        layers: str,
        noise_candidates: int,
        **weight: float,
    ) -> io.NodeOutput:
        weights = {term.name: weight.get(f"{term.name}_weight", 1.0) for term in TERMS}
        if not any(weights.values()):
            raise BindingError("All the loss weights are 0. Raise one, or set strength to 0.")
        own_step = Step(step_rule, step) if step else None
        return io.NodeOutput(
            Settings(
                weights,
                window or None,
                updates or None,
                own_step,
                layers.strip() or None,
                noise_candidates or None,
            )
        )
