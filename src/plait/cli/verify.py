"""`plait verify`: whether Plait computes the user's model rightly, and if not, where it errs."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Exit, Option

from plait.cli import flags
from plait.ir import Source
from plait.runtime.inputs import format_shape
from plait.support.errors import InputError
from plait.support.options import Options
from plait.support.text_tables import printable
from plait.tasks.reporting import counted

ORACLES = ("reference", "onnxruntime", "litert")
_LISTED = 8  # Nodes of a group, in text.


def verify(
    options: Options,
    model: flags.Source,
    against: Annotated[
        str, Option(metavar="|".join(ORACLES), help="What gives the expected values.")
    ] = "reference",
    tolerance: Annotated[
        float | None,
        Option(
            metavar="ERROR",
            help="The relative L2 error that a float tensor may have: 1e-4, or 0.1 for int8.",
        ),
    ] = None,
    shape: flags.Shape = None,
    inputs: flags.Inputs = None,
    as_json: flags.Json = False,
) -> None:
    """Compare every tensor with an oracle's, and name the first node that is wrong."""
    if against not in ORACLES:
        raise InputError(f"--against must be one of {ORACLES}, found {against!r}")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance must be finite and not negative, found {tolerance}")
    # Imported here, because it brings in the compiler, which is slow to load.
    from plait.tools.verify.verdict import verify_model

    report = verify_model(model, shape, inputs, options, against, tolerance)
    print(json.dumps(report, indent=2) if as_json else "\n".join(map(printable, _lines(report))))
    if report["verdict"] == "diverges":
        raise Exit(1)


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
