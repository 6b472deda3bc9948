"""`plait bench`: Plait beside other engines, on the user's own model and machine."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from plait.cli import flags
from plait.cli.comparison import engines, machine
from plait.cli.comparison.rounds import Comparison, compare
from plait.cli.source import locate
from plait.hardware import cpu_name
from plait.options import Options
from plait.runtime.inputs import format_shape


def bench(
    options: Options,
    model: flags.Source,
    shape: flags.Shape = None,
    inputs: flags.Inputs = None,
    against: Annotated[
        str | None,
        Option(metavar="NAMES", help="Of onnxruntime,openvino. By default, those installed."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Time a model in Plait and in other engines, after checking that they agree."""
    # With none installed, asking for all of them gives the message that says how to get them.
    peers = flags.split_names(against or "") or engines.installed_peers() or engines.PEERS
    engines.check_peers(peers)
    job = _job(model, shape, inputs, options)
    report = _report(model, job, compare(job, peers))
    print(json.dumps(report, indent=2) if as_json else _as_text(report))


def _job(
    model: str, shapes: list[str] | None, inputs: Path | None, options: Options
) -> engines.Job:
    # Imported here, because they bring in onnx, which is slow to load.
    from plait.cli import feeds
    from plait.formats.onnx import import_model

    path = locate(model).path
    module = import_model(path)
    feeds.check_comparable(module)
    tensors = feeds.feeds_for(module, shapes, inputs)
    return engines.Job(path, tensors, feeds.named_sizes(module.graph, tensors), options)


def _report(model: str, job: engines.Job, result: Comparison) -> dict[str, Any]:
    return {
        "model": model,
        "shapes": {name: array.shape for name, array in job.feeds.items()},
        "cpu": cpu_name(),
        "threads": job.options.threads,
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
        "",
        f"{'engine':<13}{'version':<12}{'ms':>10}{'error':>11}{'speed-up':>10}",
    ]
    for name, row in report["engines"].items():
        error = "reference" if name == report["reference"] else f"{row['error']:.1e}"
        speedup = "" if name == engines.PLAIT else f"{row['speedup']:.2f}x"
        lines.append(f"{name:<13}{row['version']:<12}{row['ms']:>10.3f}{error:>11}{speedup:>10}")
    lines += ["", "The speed-up is the engine's time over Plait's: above 1, Plait is faster."]
    return "\n".join(line.rstrip() for line in lines)
