"""The facts of a run, in words. Each method has a file, with its TITLES and its `lines`."""

from collections.abc import Iterable

from ...binding.host.sampling.method import Fact, Overridden, Report, Request
from . import inspection, rbind, regions, structure, subjects

_METHODS = (regions, subjects, rbind, structure, inspection)
_TITLES = {kind: title for method in _METHODS for kind, title in method.TITLES.items()}


def report_text(report: Report, first: Request | None = None) -> str:
    """What the `first` request did, then what the others did under their names."""
    parts = [] if first is None else [facts_text(report.facts[first])]
    for request, facts in report.facts.items():
        if request is not first and (first is None or Overridden() not in facts):
            parts.append(f"{_TITLES[type(request)]}: {facts_text(facts)}")
    return "\n\n".join(parts)


def facts_text(facts: Iterable[Fact]) -> str:
    ordered = sorted(facts, key=lambda fact: not isinstance(fact, rbind.HEADLINES))
    return "\n".join(line for fact in ordered for m in _METHODS for line in m.lines(fact))
