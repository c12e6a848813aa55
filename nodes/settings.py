"""The node that overrides a preset."""

from typing import Any, get_args

from comfy_api.latest import io

from ..binding.errors import BindingError
from ..binding.guidance.objective import Term
from ..binding.guidance.paper import PAPER_TERMS
from ..binding.guidance.presets import Settings
from ..binding.guidance.step import COMMON_STEP, Step, StepRule
from ..binding.guidance.terms import TERMS
from .sockets import CATEGORY, SettingsType

_LEADING = 4  # weights that stand first in stored workflows; those of later terms go last
_PAPERS = {term.name for term in PAPER_TERMS}


def _weights(terms: tuple[type[Term], ...], **options: bool) -> list[Any]:
    limits = {"default": 1.0, "min": 0.0, "max": 10.0, "step": 0.05}
    return [
        io.Float.Input(
            f"{term.name}_weight",
            display_name=f"{term.name} weight (0 = off)",
            tooltip=term.purpose
            + ("" if term.name in _PAPERS else " Not used by the paper preset."),
            **limits,
            **options,
        )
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
                    display_name="window (0 = preset's)",
                    default=0.0,
                    min=0.0,
                    max=1.0,
                    step=0.05,
                    tooltip="The share of steps to guide, from the first. 0 keeps the preset's.",
                ),
                io.Int.Input(
                    "updates",
                    display_name="updates (0 = preset's)",
                    default=0,
                    min=0,
                    max=50,
                    tooltip="Corrections in each guided step. 0 keeps the preset's.",
                ),
                io.Float.Input(
                    "step",
                    display_name="step (0 = preset's)",
                    default=0.0,
                    min=0.0,
                    max=1000.0,
                    step=0.1,
                    tooltip="How far each correction moves the picture, in the unit below. "
                    "0 keeps the preset's step, and the unit is then not used.",
                ),
                io.Combo.Input(
                    "step_rule",
                    display_name="step's unit (if step > 0)",
                    options=list(get_args(StepRule)),
                    tooltip="Used only when step is above 0. percent: of the noise, at any "
                    f"picture size (the presets use {COMMON_STEP.size:g}). gradient: the paper's "
                    "step size (6 to 8). length: of the whole move, which does less in a large "
                    "picture.",
                ),
                io.String.Input(
                    "layers",
                    display_name="layers (empty = model's)",
                    default="",
                    tooltip="Whose attention to read, such as input.7-8, output.3-5 on a UNet or "
                    "block.5-12 on a transformer. Empty keeps the model's.",
                ),
                io.Int.Input(
                    "noise_candidates",
                    display_name="start noises (0 = preset's)",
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
