"""`plait quantize`: an int8 ONNX file from a float model and samples of its inputs."""

from __future__ import annotations

import json
from collections.abc import Iterator
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from plait.cli import flags
from plait.cli.messages import say
from plait.cli.run import check_purposes, read_flags, run
from plait.loading.model_files import locate
from plait.runtime.inputs import format_shape
from plait.support.errors import InputError, UnsupportedError, reporting_memory
from plait.support.options import Options
from plait.support.text_tables import printable
from plait.tasks.batch_job.input_files import Kind, find_inputs
from plait.tasks.batch_job.task_choice import asked_task, load_for_task
from plait.tasks.postprocessing.embedding_head import lists_pooling
from plait.tasks.recipe import Task, is_language_model

# The flags of `plait run` that say how inputs are read and prepared, and what the outputs are.
_SHARED = (
    *("task", "pool", "normalize", "top", "labels", "scores", "column", "sheet", "header_line"),
    *("encoding", "delimiter", "quoting", "tokenizer", "max_length", "prompt", "prompt_name"),
    *("preprocessor", "resize", "resample", "crop", "rescale", "mean", "std"),
)
_LISTED = 8  # Layers in float, in text.


def quantize(
    options: Options,
    model: flags.Source,
    data: Annotated[
        list[str],
        Argument(metavar="SAMPLES", help="Texts, images or tensors, as `plait run` reads them."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="A .onnx file, or else a folder.")
    ],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing files.")] = False,
    max_loss: Annotated[
        float | None,
        Option(
            metavar="LOSS",
            help="The share of top labels that may change (0.02), or 1 - mean cosine (0.005).",
        ),
    ] = None,
    max_samples: Annotated[
        int, Option(metavar="N", help="Draw at most so many from the input.", min=1)
    ] = 1024,
    skip_errors: Annotated[bool, Option("--skip-errors", help="Leave out bad samples.")] = False,
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Write an int8 ONNX model that keeps the float model's quality on your samples."""
    if max_loss is not None and not 0 <= max_loss <= 1:
        raise InputError(f"--max-loss must be from 0 to 1, found {max_loss}")
    # Imported here, because they bring in onnx and LLVM, which are slow to load.
    from plait.cli.samples import read_samples, side_files
    from plait.tools.quantize import job, reading
    from plait.tools.quantize.output import Output

    recipe, reader, used = read_flags(shared)
    inputs = find_inputs(data, output, output / ".plait", bool(reader.columns))
    check_purposes(inputs, used | {"skip_errors": skip_errors or None})
    files = locate(model)
    reading.check_format(files.path)
    if recipe.task is Task.GENERATE or (not recipe.task and is_language_model(files)):
        raise UnsupportedError("a language model is quantised as it loads: use `precision=int8`")
    asked = Task.NONE if inputs.kind is Kind.TENSORS else asked_task(recipe, options)
    texts = 0 if inputs.kind in (Kind.IMAGES, Kind.TENSORS) else len(reader.columns) or 1
    with reporting_memory():
        loaded = load_for_task(model, files, options, recipe, asked, texts)
        with loaded.model as original:
            own = job.model_files(loaded.files.path)
            sources = [*own, *map(Path, inputs.paths)]
            destination = Output(output, overwrite, sources, side_files(loaded.files))
            network = reading.read_network(own[0], loaded.origin.options.signature)
            samples = read_samples(loaded, inputs, reader, max_samples, skip_errors)
            size = sum(each.stat().st_size for each in own)
            report = job.quantize(network, original, size, samples, destination, max_loss, options)
    if not asked and loaded.recipe.task is Task.EMBED and not lists_pooling(files):
        say("An ONNX file states no task: give --task embed when you run it.")
    report = {"model": model} | report
    print(json.dumps(report, indent=2) if as_json else "\n".join(map(printable, _lines(report))))


def _with_shared_flags() -> Signature:
    own, theirs = (signature(each, eval_str=True).parameters for each in (quantize, run))
    named = [each for each in own.values() if each.kind is not Parameter.VAR_KEYWORD]
    return Signature([*named, *(theirs[name] for name in _SHARED)])


quantize.__signature__ = _with_shared_flags()  # type: ignore[attr-defined]


def _lines(report: dict[str, Any]) -> Iterator[str]:
    counts, floats = report["samples"], report["float_layers"]
    yield f"model    {report['model']}"
    yield f"wrote    {report['output']}"
    yield (
        f"samples  {counts['calibration']} to calibrate, {counts['search']} to choose layers, "
        f"{counts['held_out']} held out"
    )
    more = f" and {len(floats) - _LISTED} more" if len(floats) > _LISTED else ""
    listing = f": {', '.join(floats[:_LISTED])}{more}" if floats else ""
    yield f"layers   {len(report['int8_layers'])} in int8, {len(floats)} in float{listing}"
    for each in report["quality"]:
        divergence = each["kl_divergence"]
        yield (
            f"quality  {each['output']!r}: {each['measure']} {1 - each['loss']:.4f} "
            f"± {each['standard_error']:.4f}, where {1 - each['bound']:g} is needed"
            + ("" if divergence is None else f"; KL divergence {divergence:.2g}")
        )
    before, after = report["float_bytes"], report["int8_bytes"]
    yield f"size     {before / 1e6:.2f} MB to {after / 1e6:.2f} MB ({after / before:.0%})"
    shapes = (f"{name} {format_shape(shape)}" for name, shape in report["shapes"].items())
    yield (
        f"speed    {report['float_ms']:.3f} ms to {report['int8_ms']:.3f} ms "
        f"({report['speedup']:.2f}x), for {', '.join(shapes)}"
    )
