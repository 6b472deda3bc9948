"""`plait bench`: Plait beside other engines, on the user's own model and machine."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from plait.cli import arrays, flags
from plait.cli.comparison import engines, machine
from plait.cli.comparison.rounds import Comparison, compare
from plait.cli.source import locate
from plait.errors import InputError
from plait.options import Options, allowed_threads
from plait.runtime.inputs import format_shape


def bench(
    model: flags.Source,
    shape: Annotated[
        list[str] | None,
        Option(metavar="NAME=1,128", help="The shape of an input. Repeat it for several."),
    ] = None,
    inputs: Annotated[
        Path | None, Option(metavar="FILE", help="Real inputs (.npy, .npz), not generated ones.")
    ] = None,
    against: Annotated[
        str | None,
        Option(metavar="NAMES", help="Of onnxruntime,openvino. By default, those installed."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    backends: flags.Backends = "cpu",
    strict: flags.Strict = False,
    threads: flags.Threads = None,
) -> None:
    """Time a model in Plait and in other engines, after checking that they agree."""
    count = allowed_threads() if threads is None else threads
    options = Options(flags.split_names(backends), strict, count)
    # With none installed, asking for all of them gives the message that says how to get them.
    peers = flags.split_names(against or "") or engines.installed_peers() or engines.PEERS
    engines.check_peers(peers)
    job = _job(model, shape or [], inputs, options)
    report = _report(model, job, compare(job, peers))
    print(json.dumps(report, indent=2) if as_json else _as_text(report))


def _job(model: str, shapes: list[str], inputs: Path | None, options: Options) -> engines.Job:
    # Imported here, because they bring in onnx, which is slow to load.
    from plait.cli.comparison import feeds
    from plait.formats.onnx import import_model

    if shapes and inputs:
        raise InputError("--inputs fixes the shapes, so it cannot be used with --shape")
    given = feeds.parse_shapes(shapes)
    path = locate(model).path
    module = import_model(path)
    feeds.check_comparable(module)
    if inputs:
        tensors = arrays.as_feeds(arrays.read_arrays(inputs), feeds.input_specs(module))
    else:
        tensors = feeds.generate_feeds(module, given)
    sizes = feeds.named_sizes(module.graph, tensors)
    return engines.Job(path, tensors, sizes, options.threads, options.backends, options.strict)


def _report(model: str, job: engines.Job, result: Comparison) -> dict[str, Any]:
    return {
        "model": model,
        "shapes": {name: array.shape for name, array in job.feeds.items()},
        "cpu": machine.cpu_name(),
        "threads": job.threads,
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
