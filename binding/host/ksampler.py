"""R-Bind KSampler: the patch, plus the host's own sampling call."""

from typing import Any

import nodes as host_nodes

from ..guidance.presets import Preset, Settings
from ..guidance.report import Report
from .rbind import patch_model


def sample(
    model: Any, preset: Preset, strength: float, settings: Settings, stock: dict[str, Any]
) -> tuple[dict[str, Any], Report]:
    """`stock` holds the stock KSampler's other inputs."""
    report = Report()
    patched = patch_model(model, preset, strength, settings, report)
    (latent,) = host_nodes.KSampler().sample(patched, **stock)
    if not report.lines:
        report.lines.append("Not guided: the run has no steps.")
    return latent, report
