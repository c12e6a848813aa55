import os
import runpy
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

pytest_plugins = ["browser"]
runpy.run_path(str(Path(__file__).parents[1] / "lab" / "boot.py"))["load_pack"]()
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # on a card, fp32 is to mean fp32
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _forget_dead_models():
    """A cached model can outlive the clones of it that a test has loaded.

    The host takes that for a leak, and would collect all garbage at every later load.
    """
    from comfy.model_management import current_loaded_models

    current_loaded_models[:] = [entry for entry in current_loaded_models if not entry.is_dead()]


@pytest.fixture(autouse=True)
def _steady_memory(monkeypatch):
    """The host batches by the free memory, which other processes must not decide."""
    ample = psutil.virtual_memory()._replace(available=16 * 2**30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: ample)


@pytest.fixture(scope="session")
def server():
    from semantic_binding.lab.server import serve

    with serve("--preview-method", "latent2rgb") as running:
        yield running


@pytest.fixture
def shown(monkeypatch):
    """What each node that took part in a run is told."""
    from semantic_binding.nodes.reports import Audience
    from semantic_binding.nodes.wording import report_text

    texts = []
    monkeypatch.setattr(Audience, "show", lambda _, *both: texts.append(report_text(*both)))
    return texts
