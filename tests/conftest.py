import runpy
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["browser"]
runpy.run_path(str(Path(__file__).parents[1] / "lab" / "boot.py"))["load_pack"]()
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")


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
