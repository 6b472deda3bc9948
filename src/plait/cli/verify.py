"""`plait verify`: whether Plait computes the user's model rightly, and if not, where it errs."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from plait.cli import flags
from plait.cli.messages import counted
from plait.frontends import is_pt2, is_tflite, rereadable
from plait.ir import Source
from plait.loading.model_files import locate
from plait.model import Model
from plait.runtime.inputs import format_shape
from plait.support.errors import InputError, UnsupportedError
from plait.support.options import Options
from plait.support.text_tables import printable
from plait.tools.bench.engines import check_peers

if TYPE_CHECKING:
    from plait.tools.verify.gaps import Gap

ORACLES = ("reference", "onnxruntime")
_RANDOM = ("RandomNormal", "RandomUniform", "Multinomial", "Bernoulli")
_LISTED = 8  # Nodes of a group, in text.


def verify(
    options: Options,
    model: flags.Source,
    against: Annotated[
        str, Option(metavar="|".join(ORACLES), help="What gives the expected values.")
    ] = "reference",
    tolerance: Annotated[
        float, Option(metavar="ERROR", help="The relative L2 error that a float tensor may have.")
    ] = 1e-4,
    shape: flags.Shape = None,
    inputs: flags.Inputs = None,
    as_json: flags.Json = False,
) -> None:
    """Compare every tensor with an oracle's, and name the first node that is wrong."""
    if against not in ORACLES:
        raise InputError(f"--against must be one of {ORACLES}, found {against!r}")
    if against != "reference":
        check_peers((against,))
    if not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance must be finite and not negative, found {tolerance}")
    report = _report(model, shape, inputs, options, against, tolerance)
    print(json.dumps(report, indent=2) if as_json else "\n".join(map(printable, _lines(report))))
    if report["verdict"] == "diverges":
        raise Exit(1)


def _report(
    model: str,
    shapes: list[str] | None,
    inputs: Path | None,
    options: Options,
    against: str,
    tolerance: float,
) -> dict[str, Any]:
    # Imported here, because they bring in onnx and LLVM, which are slow to load.
    from plait.compiler.pipeline import compile_module
    from plait.frontends.onnx.importer import import_proto, open_model
    from plait.tools import sample_inputs
    from plait.tools.verify.engines import OnnxRuntime, Reference, Subject
    from plait.tools.verify.inquiry import inquire
    from plait.tools.verify.pieces import Cutter
    from plait.tools.verify.search import Search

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
    proto, folder = open_model(content)
    module = import_proto(proto, folder)
    sample_inputs.check_comparable(module)
    for source in module.sources:
        if source.op_type.startswith(_RANDOM):
            raise UnsupportedError(f"node {source} draws random numbers, so no two runs agree")
    tensors = sample_inputs.feeds_for(module, shapes, inputs)
    sample_inputs.named_sizes(module.graph, tensors)  # Refuses bad shapes in the user's own terms.

    oracle = Reference(folder) if against == "reference" else OnnxRuntime(folder, options.threads)
    with Model(compile_module(module, options).program) as real:
        search = Search(Cutter(proto, module.wiring, tensors), oracle, tolerance)
        if lacking := [name for name in module.output_names if name not in search.expected]:
            raise UnsupportedError(f"{against} gives no array for the output {lacking[0]!r}")
        outcome = inquire(real, tensors, Subject(folder, options, module.sources), search)
    finding = outcome.finding
    worst = max(search.compared, key=lambda gap: gap.error, default=None)
    return {
        "model": model,
        "shapes": {name: array.shape for name, array in tensors.items()},
        "against": against,
        "verdict": outcome.verdict,
        "node": finding and finding.nodes[-1]._asdict() | _measure(finding.gap),
        "group": [node._asdict() for node in finding.nodes] if finding else [],
        "outputs": [_measure(gap) for gap in outcome.outputs],
        "compared": len(search.compared),
        "worst": worst and _measure(worst),
    }


def _measure(gap: Gap) -> dict[str, Any]:
    error = gap.error if math.isfinite(gap.error) else None  # JSON has no infinity.
    return {"tensor": gap.tensor, "error": error, "allowed": gap.allowed, "detail": gap.detail}


def _lines(report: dict[str, Any]) -> Iterator[str]:
    shapes = (f"{name} {format_shape(shape)}" for name, shape in report["shapes"].items())
    yield f"model    {report['model']}"
    yield f"inputs   {', '.join(shapes)}"
    yield f"against  {report['against']}"
    for output in report["outputs"]:
        yield f"output   {_error(output)}"
    if report["worst"]:
        yield f"worst    {_error(report['worst'])}, of {counted(report['compared'], 'tensor')}"
    yield ""
    yield from _conclusion(report["verdict"], report["node"], report["group"])


def _conclusion(verdict: str, node: Any, group: list[Any]) -> Iterator[str]:
    if verdict == "agrees":
        yield "Every tensor agrees."
    elif node is None:
        yield "The outputs diverge, but no part of the model does so when it is compiled alone."
    elif verdict == "rounding":
        yield f"No node is wrong. Rounding first shows at node {_named(node)}: {_error(node)}."
    else:
        yield f"Node {_named(node)} diverges: {_error(node)}, where {node['allowed']:g} is allowed."
        if others := group[:-1]:
            more = f" and {len(others) - _LISTED} more" if len(others) > _LISTED else ""
            listing = ", ".join(map(_named, others[-_LISTED:]))
            yield f"It does so when it is compiled together with {listing}{more}."


def _named(node: dict[str, Any]) -> str:
    return str(Source(node["name"], node["op_type"]))


def _error(measure: dict[str, Any]) -> str:
    if measure["error"] is None:
        return f"{measure['tensor']!r} has an infinite error ({measure['detail']})"
    return f"{measure['tensor']!r} has an error of {measure['error']:.1e}"
