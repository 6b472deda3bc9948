"""`plait bench`: Plait beside other engines, on the user's own model and machine."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from plait.cli import flags
from plait.frontends import import_model, is_pt2, is_tflite
from plait.loading.model_files import locate
from plait.runtime.inputs import format_shape
from plait.support.errors import InputError
from plait.support.hardware import cpu_name
from plait.support.options import Options
from plait.support.text_tables import printable
from plait.tools.bench import engines, machine
from plait.tools.bench.rounds import Comparison, compare
from plait.tools.bench.standards import standard_for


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
    from plait.tools import sample_inputs

    path, named = locate(model).path, flags.split_names(against or "")
    if os.path.exists(path) and path.is_fifo():
        raise InputError("each engine reads the model for itself, so it cannot be a pipe")
    if is_pt2(path):
        raise InputError(
            "no other engine here reads a .pt2 file: `plait profile` times Plait alone"
        )
    peers = _peers(path, named)
    module = import_model(path, signature=options.signature)
    sample_inputs.check_comparable(module)
    tensors = sample_inputs.feeds_for(module, shape, inputs)
    job = engines.Job(path, tensors, sample_inputs.named_sizes(module.graph, tensors), options)
    standard = standard_for(job, module, peers, locate(original).path if original else None)
    # OpenVINO reads only some TFLite files.
    dispensable = peers[1:] if is_tflite(path) and not named else ()
    report = _report(model, job, compare(job, peers, standard, dispensable))
    print(json.dumps(report, indent=2) if as_json else _as_text(report))


def _peers(path: Path, named: tuple[str, ...]) -> tuple[str, ...]:
    readers = engines.readers_of(path)
    installed = tuple(name for name in readers if name in engines.installed_peers())
    # With none installed, asking for all of them gives the message that says how to get them.
    engines.check_peers(peers := named or installed or readers)
    if unable := [name for name in peers if name not in readers]:
        raise InputError(f"{unable[0]} cannot read this format: choose from {', '.join(readers)}")
    return peers


def _report(model: str, job: engines.Job, result: Comparison) -> dict[str, Any]:
    return {
        "model": model,
        "shapes": {name: array.shape for name, array in job.feeds.items()},
        "cpu": cpu_name(),
        "threads": job.options.threads,
        "precision": job.options.precision,
        "reference": result.reference,
        "engines": {
            name: {
                "version": version,
                "ms": result.milliseconds(name),
                "error": result.errors[name],
                "speedup": result.speedup(name),
                "rounds_ms": [1000 * seconds for seconds in result.times[name]],
            }
            for name, version in machine.versions(result.times).items()
        },
    }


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
        speedup = "" if name == engines.PLAIT else f"{row['speedup']:.2f}x"
        lines.append(f"{name:<13}{row['version']:<12}{row['ms']:>10.3f}{error:>11}{speedup:>10}")
    if (precision := report["precision"]) != "f32":
        lines += ["", f"Only Plait and OpenVINO were asked for {precision}."]
    lines += ["", "The speed-up is the engine's time over Plait's: above 1, Plait is faster."]
    return "\n".join(printable(line.rstrip()) for line in lines)
