"""The node that overrides a preset."""

from typing import get_args

from comfy_api.latest import io

from ..binding.errors import BindingError
from ..binding.guidance.presets import Settings
from ..binding.guidance.step import Step, StepRule
from .sockets import CATEGORY, SettingsType

_WEIGHTS = {
    "focus_weight": "Makes every object appear, each in a place of its own.",
    "attribute_weight": "Draws each attribute to its object and away from the others.",
    "relation_weight": "Draws a relation's words to both objects and keeps the two apart.",
    "direction_weight": "Makes left, right, above and below hold. Not used by the paper preset.",
}


class RBindSettings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindSettings",
            display_name="R-Bind Settings",
            category=CATEGORY,
            description="Overrides parts of an R-Bind preset. As it comes, it changes nothing.",
            inputs=[
                *(
                    io.Float.Input(name, default=1.0, min=0.0, max=10.0, step=0.05, tooltip=tooltip)
                    for name, tooltip in _WEIGHTS.items()
                ),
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
        weights = tuple(weight[name] for name in _WEIGHTS)
        if not any(weights):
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
