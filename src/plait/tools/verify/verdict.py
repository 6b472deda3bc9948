"""One verification, from a model and its inputs to a verdict."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from plait.compiler.pipeline import compile_module
from plait.frontends import is_pt2, is_tflite, rereadable
from plait.frontends.common.detection import is_gguf
from plait.frontends.onnx.importer import import_proto, open_model
from plait.frontends.weights.safetensors import is_safetensors
from plait.loading.model_files import locate
from plait.model import Model
from plait.support.errors import InputError, UnsupportedError
from plait.support.options import Options
from plait.tools import sample_inputs
from plait.tools.verify.engines import OnnxRuntime, Reference, Subject, tensors_among
from plait.tools.verify.gaps import Gap
from plait.tools.verify.pieces import Cutter, Tensors
from plait.tools.verify.search import Finding, Search

_RANDOM = ("RandomNormal", "RandomUniform", "Multinomial", "Bernoulli")

# The verdict, its cause, and the gaps in the real plan's outputs, if it ran to its end.
Outcome = tuple[Literal["agrees", "rounding", "diverges"], Finding | None, Sequence[Gap]]


def verify_model(
    model: str,
    shape: list[str] | None,
    inputs: Path | None,
    options: Options,
    against: str,
    tolerance: float,
) -> dict[str, Any]:
    """The report of `plait verify --json`. `against` is "reference" or "onnxruntime"."""
    if is_tflite(content := rereadable(locate(model).path)):
        raise UnsupportedError(
            "verify cuts a model into smaller ONNX models, so it cannot take a TFLite file: "
            "`plait bench` compares the outputs of one with those of LiteRT's reference kernels"
        )
    if is_pt2(content):
        raise UnsupportedError(
            "verify cuts a model into smaller ONNX models, so it cannot take a .pt2 file: "
            "export the model with torch.onnx.export"
        )
    if is_safetensors(content) or is_gguf(content):
        kind = "a GGUF file" if is_gguf(content) else "safetensors"
        results = "the logits of a Generator" if is_gguf(content) else "the outputs of plait.load"
        raise UnsupportedError(
            f"verify cuts a model into smaller ONNX models, so it cannot take {kind}: "
            f'compare {results} with those of backends=["reference"]'
        )
    proto, folder = open_model(content)
    module = import_proto(proto, folder)
    sample_inputs.check_comparable(module)
    for source in module.sources:
        if source.op_type.startswith(_RANDOM):
            raise UnsupportedError(f"node {source} draws random numbers, so no two runs agree")
    tensors = sample_inputs.feeds_for(module, shape, inputs)
    sample_inputs.named_sizes(module.graph, tensors)  # Refuses bad shapes in the user's own terms.

    oracle = Reference(folder) if against == "reference" else OnnxRuntime(folder, options.threads)
    with Model(compile_module(module, options).program) as real:
        search = Search(Cutter(proto, module.wiring, tensors), oracle, tolerance)
        if lacking := [name for name in module.output_names if name not in search.expected]:
            raise UnsupportedError(f"{against} gives no array for the output {lacking[0]!r}")
        subject = Subject(folder, options, module.sources)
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
    try:
        cold = search.gaps(tensors_among(model.run(feeds)))
        model.warmup(feeds)
        warm = search.gaps(tensors_among(model.run(feeds)))
    except InputError:
        # The oracle took these inputs, so it is a wrong value that a later node has refused.
        fault = _gravest(search.span_by_span(replace(subject, warm=True)))
        if fault and fault.is_fault:
            return "diverges", fault, ()
        raise
    outputs = [max(pair, key=lambda gap: gap.error) for pair in zip(cold, warm, strict=True)]
    finding = _gravest(search.node_by_node(subject))
    if finding and finding.is_fault:
        return "diverges", finding, outputs
    # Warming up may change the plan. If it changes no error, one search serves for both.
    for is_warm, gaps in [(False, cold), (True, [] if warm == cold else warm)]:
        if any(gap.is_wide for gap in gaps):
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
