"""`plait bench`: Plait beside other engines, on the user's own model and machine."""

from __future__ import annotations

import json
from typing import Annotated, Any

from typer import Option

from plait.cli import flags
from plait.cli.messages import progress
from plait.runtime.inputs import format_shape
from plait.support.options import Options
from plait.support.text_tables import printable
from plait.tools.bench.engines import PLAIT


def bench(
    options: Options,
    model: flags.Source,
    shape: flags.Shape = None,
    inputs: flags.Inputs = None,
    against: Annotated[
        str | None,
        Option(metavar="NAMES", help="Of onnxruntime,openvino,litert. By default, all that can."),
    ] = None,
    original: Annotated[
        str | None,
        Option(metavar="MODEL", help="The f32 source of a quantised ONNX model, to judge it by."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Time a model in Plait and in other engines, after checking that they agree."""
    # Imported here, because it brings in the ops, which are slow to load.
    from plait.tools.bench.benchmark import benchmark

    named = flags.split_names(against or "")
    report = benchmark(model, options, shape, inputs, named, original, progress)
    print(json.dumps(report, indent=2) if as_json else _as_text(report))


def _as_text(report: dict[str, Any]) -> str:
    shapes = (f"{name} {format_shape(shape)}" for name, shape in report["shapes"].items())
    lines = [
        f"model    {report['model']}",
        f"inputs   {', '.join(shapes)}",
        f"cpu      {report['cpu']}",
        f"threads  {report['threads']}",
        f"errors   against {report['reference']}",
        "",
        f"{'engine':<13}{'version':<12}{'ms':>10}{'error':>11}{'speed-up':>10}",
    ]
    for name, row in report["engines"].items():
        error = "reference" if name == report["reference"] else f"{row['error']:.1e}"
        speedup = "" if name == PLAIT else f"{row['speedup']:.2f}x"
        lines.append(f"{name:<13}{row['version']:<12}{row['ms']:>10.3f}{error:>11}{speedup:>10}")
    if (precision := report["precision"]) != "f32":
        lines += ["", f"Only Plait and OpenVINO were asked for {precision}."]
    lines += ["", "The speed-up is the engine's time over Plait's: above 1, Plait is faster."]
    return "\n".join(printable(line.rstrip()) for line in lines)
