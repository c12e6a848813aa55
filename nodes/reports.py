"""Brings a run's report to the nodes that took part, and to the log. js/reports.js shows it."""

import logging
from typing import Any

from comfy_execution.utils import get_executing_context

from ..binding.host.sampling.method import Report, Request
from ..binding.methods.regions import Shared
from ..binding.spec import Spec
from .region_map import legend, region_maps
from .wording import facts_text, report_text
from .wording.reading import reading_text

EVENT = "semantic_binding.report"


class Audience:
    """The node that is running now, as the listener of later runs.

    Its schema must be `not_idempotent`, or the host gives its cached result, which names this
    node, to another node with the same inputs.
    """

    def __init__(self) -> None:
        self._node = getattr(get_executing_context(), "node_id", None)

    def __call__(self, report: Report, request: Request) -> None:
        if request is next(other for other in report.facts if other.listener):
            logging.info("%s", report_text(report))
        self.show(report, request)

    def show(self, report: Report, request: Request) -> None:
        if (sampler := get_executing_context()) is not None:
            from server import PromptServer  # only a running host can import this

            server = PromptServer.instance
            shared = (fact for fact in report.facts[request] if isinstance(fact, Shared))
            message = {
                "prompt_id": sampler.prompt_id,
                "sampler": sampler.node_id,
                "node": self._node,
                "text": report_text(report, request),
                "regions": [{"legend": legend(f), "images": region_maps(f)} for f in shared],
            }
            server.send_sync(EVENT, message, server.client_id)


def awaiting(text: str = "") -> dict[str, Any]:
    """The `ui` of a node whose work is done in a sampler, which should send it a report."""
    return {"text": [text], "awaits": [True]}


def prompt_ui(spec: Spec, edits: str, facts: list[object], awaits: bool) -> dict[str, Any]:
    """The `ui` of Bind Prompt. Its editor draws the reading from `source`, so it shows `brief`."""
    brief = facts_text(facts)
    return {
        "text": ["\n".join(filter(None, [brief, reading_text(spec)]))],
        "brief": [brief],
        "source": [{"prompt": spec.prompt, "edits": edits}],
        "awaits": [awaits],
    }
