"""One verification, from a model and its inputs to a verdict."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from plait.model import Model
from plait.support.errors import InputError
from plait.tools.verify.engines import Subject, tensors_among
from plait.tools.verify.gaps import Gap
from plait.tools.verify.pieces import Tensors
from plait.tools.verify.search import Finding, Search


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["agrees", "rounding", "diverges"]
    finding: Finding | None
    outputs: Sequence[Gap]  # Of the real plan, if it ran to its end.


def inquire(model: Model, feeds: Tensors, subject: Subject, search: Search) -> Outcome:
    """`model` is the real plan, and `subject` runs pieces of the model with the same options."""
    try:
        cold = search.gaps(tensors_among(model.run(feeds)))
        model.warmup(feeds)
        warm = search.gaps(tensors_among(model.run(feeds)))
    except InputError:
        # The oracle took these inputs, so it is a wrong value that a later node has refused.
        fault = _gravest(search.span_by_span(replace(subject, warm=True)))
        if fault and fault.is_fault:
            return Outcome("diverges", fault, ())
        raise
    outputs = [max(pair, key=lambda gap: gap.error) for pair in zip(cold, warm, strict=True)]
    finding = _gravest(search.node_by_node(subject))
    if finding and finding.is_fault:
        return Outcome("diverges", finding, outputs)
    # Warming up may change the plan. If it changes no error, one search serves for both.
    for is_warm, gaps in [(False, cold), (True, [] if warm == cold else warm)]:
        if any(gap.is_wide for gap in gaps):
            fused = _gravest(search.span_by_span(replace(subject, warm=is_warm)))
            if fused is None or fused.is_fault:
                return Outcome("diverges", fused, outputs)
            finding = finding or fused
    return Outcome("rounding" if finding else "agrees", finding, outputs)


def _gravest(findings: Iterable[Finding]) -> Finding | None:
    """The first fault, or else the first place where rounding shows."""
    first = None
    for finding in findings:
        if finding.is_fault:
            return finding
        first = first or finding
    return first
