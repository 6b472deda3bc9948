"""One verification, from a model and its inputs to a verdict."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from plait.compiler.pipeline import compile_module
from plait.loading.model_source import ModelSource
from plait.model import Model
from plait.support.errors import InputError, UnsupportedError
from plait.support.options import Options
from plait.tools import sample_inputs
from plait.tools.verify.engines import Subject, tensors_among
from plait.tools.verify.formats import search_of
from plait.tools.verify.gaps import Gap
from plait.tools.verify.pieces import Tensors
from plait.tools.verify.search import Finding, Search

_RANDOM = ("RandomNormal", "RandomUniform", "Multinomial", "Bernoulli")
# Of a language model's prompt. One token would attend only to itself, which shows little.
_TOKENS = 20
_TOLERANCE = 1e-4
# The oracles compute in float32, and a GEMM on rows with outliers is some hundredths off.
_INT8_TOLERANCE = 0.1

# The verdict, its cause, and the gaps in the real plan's outputs, if it ran to its end.
Outcome = tuple[Literal["agrees", "rounding", "diverges"], Finding | None, Sequence[Gap]]


def verify_model(
    model: str,
    shape: list[str] | None,
    inputs: Path | None,
    options: Options,
    against: str,
    tolerance: float | None,
) -> dict[str, Any]:
    """The report of `plait verify --json`. `against` is "reference" or the format's runtime."""
    origin = ModelSource.of(model, replace(options, cache_dir=None))
    module = origin.read()
    if tolerance is None:
        is_rounded = options.precision == "int8" and not module.is_quantised
        tolerance = _INT8_TOLERANCE if is_rounded else _TOLERANCE
    sample_inputs.check_comparable(module)
    for source in module.sources:
        if source.op_type.startswith(_RANDOM):
            raise UnsupportedError(f"node {source} draws random numbers, so no two runs agree")
    tensors = sample_inputs.feeds_for(module, shape, inputs, _TOKENS)
    if (variant := sample_inputs.variant_for(module, tensors)).renamed:
        origin = replace(origin, variant=variant)
        module = origin.read()
    sample_inputs.named_sizes(module.graph, tensors)  # Refuses bad shapes in the user's own terms.

    with Model(compile_module(module, options).program) as real:
        search = search_of(origin, module, tensors, against, tolerance)
        outputs_by_name = search.cutter.outputs
        if lacking := [n for n, tensor in outputs_by_name.items() if tensor not in search.expected]:
            raise UnsupportedError(f"{against} gives no array for the output {lacking[0]!r}")
        subject = Subject(search.cutter, options, module.sources)
        verdict, finding, outputs = _judge(real, tensors, subject, search)
    worst = max(search.compared, key=lambda gap: gap.error, default=None)
    return {
        "model": model,
        "shapes": {name: array.shape for name, array in tensors.items()},
        "against": against,
        "verdict": verdict,
        "node": finding and finding.nodes[-1]._asdict() | _measure(finding.gap),
        "group": [node._asdict() for node in finding.nodes] if finding else [],
        "outputs": [_measure(gap) for gap in outputs],
        "compared": len(search.compared),
        "worst": worst and _measure(worst),
    }


def _measure(gap: Gap) -> dict[str, Any]:
    error = gap.error if math.isfinite(gap.error) else None  # JSON has no infinity.
    return {"tensor": gap.tensor, "error": error, "allowed": gap.allowed, "detail": gap.detail}


def _judge(model: Model, feeds: Tensors, subject: Subject, search: Search) -> Outcome:
    """`model` is the real plan, and `subject` runs pieces of the model with the same options."""

    def first_call() -> Tensors:
        model.reset()
        # A language model updates its KV cache in place.
        results = model.run({name: array.copy() for name, array in feeds.items()})
        return tensors_among(search.cutter.by_tensor(results))

    try:
        first = first_call()
        model.warmup({name: array.copy() for name, array in feeds.items()})
        later = first_call()
    except InputError:
        # The oracle took these inputs, so it is a wrong value that a later node has refused.
        fault = _gravest(search.span_by_span(replace(subject, warm=True)))
        if fault and fault.is_fault:
            return "diverges", fault, ()
        raise
    cold, warm = search.gaps(first), search.gaps(later)
    outputs = [max(pair, key=lambda gap: gap.error) for pair in zip(cold, warm, strict=True)]
    finding = _gravest(search.node_by_node(subject))
    if finding and finding.is_fault:
        return "diverges", finding, outputs
    # Warming up may change the plan. If it changes no error, one search serves for both.
    for is_warm, found, gaps in [(False, first, cold), (True, later, [] if warm == cold else warm)]:
        if any(gap.is_wide for gap in gaps) and not (finding and search.is_as_unfused(found)):
            fused = _gravest(search.span_by_span(replace(subject, warm=is_warm)))
            if fused is None or fused.is_fault:
                return "diverges", fused, outputs
            finding = finding or fused
    return "rounding" if finding else "agrees", finding, outputs


def _gravest(findings: Iterable[Finding]) -> Finding | None:
    """The first fault, or else the first place where rounding shows."""
    first = None
    for finding in findings:
        if finding.is_fault:
            return finding
        first = first or finding
    return first
