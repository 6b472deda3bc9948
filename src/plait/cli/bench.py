"""`plait bench`: Plait beside other engines, on the user's own model and machine."""

from __future__ import annotations

import json
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

from typer import Option

from plait.cli import flags
from plait.cli.messages import progress
from plait.loading.model_files import locate
from plait.runtime.inputs import format_shape
from plait.support.errors import InputError
from plait.support.options import Options
from plait.support.text_tables import printable
from plait.tasks.generation.opening import open_generator
from plait.tasks.recipe import is_language_model
from plait.tools.bench.engines import EAGER, PLAIT
from plait.tools.bench.generation import Workload, benchmark_generation


class Timed(StrEnum):
    GENERATE = "generate"
    NONE = "none"  # One call of the model.


def bench(
    options: Options,
    model: flags.Source,
    shape: flags.Shape = None,
    inputs: flags.Inputs = None,
    against: Annotated[
        str | None,
        Option(metavar="NAMES", help="The other engines. By default, all that read the format."),
    ] = None,
    original: Annotated[
        str | None,
        Option(metavar="MODEL", help="The f32 source of a quantised ONNX model, to judge it by."),
    ] = None,
    task: Annotated[
        Timed | None, Option(help="Time generating text, or one call. By default, as for run.")
    ] = None,
    prompt_tokens: Annotated[
        int | None, Option(metavar="N", help="Of a language model's prompt. By default 512.", min=1)
    ] = None,
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="Of each reply. By default 128.", min=1)
    ] = None,
    concurrency: Annotated[
        str | None, Option(metavar="N,N", help="Numbers of requests at once. By default 4,16.")
    ] = None,
    rounds: Annotated[
        int | None, Option(metavar="N", help="Of each timing of text. By default 3.", min=1)
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Time a model in Plait and in other engines that agree with it, or time generating text."""
    of_calls = _given(shape=shape, inputs=inputs, against=against, original=original)
    counts = None if concurrency is None else _counts(concurrency)
    workload = Workload(prompt_tokens, max_tokens, counts, rounds)
    if _generates(model, task, of_calls):
        if of_calls:
            raise InputError(f"`{of_calls[0]}=` does not apply to generating text")
        load = partial(open_generator, model, options)
        report = benchmark_generation(model, load, options, workload, progress)
        print(json.dumps(report, indent=2) if as_json else _generation_as_text(report))
        return
    if of_text := _given(**vars(workload)):
        raise InputError(f"`{of_text[0]}=` is for a language model, or for `task=generate`")
    # Imported here, because it brings in the ops, which are slow to load.
    from plait.tools.bench.benchmark import benchmark

    named = flags.split_names(against or "")
    report = benchmark(model, options, shape, inputs, named, original, progress)
    print(json.dumps(report, indent=2) if as_json else _as_text(report))


def _given(**values: object) -> list[str]:
    return [name for name, value in values.items() if value is not None]


def _counts(listing: str) -> tuple[int, ...]:
    words = flags.split_names(listing)
    if not words or not all(word.isdecimal() and int(word) for word in words):
        raise InputError(f"--concurrency takes numbers of requests like 4,16; found {listing!r}")
    return tuple(map(int, words))


def _generates(model: str, task: Timed | None, of_calls: list[str]) -> bool:
    """The flags for one call choose an ONNX export, even that of a language model."""
    if task is Timed.NONE:
        return False
    # This also downloads the model, which is then no part of the time to load it.
    files = locate(model, prefers_weights=bool(task) or not of_calls)
    is_export = files.path.suffix.lower() == ".onnx"
    return bool(task) or (is_language_model(files) and not (is_export and of_calls))


def _generation_as_text(report: dict[str, Any]) -> str:
    prompt, decoding = report["prompt"], report["decoding"]
    lines = [
        f"model    {report['model']}",
        f"cpu      {report['cpu']}",
        f"threads  {report['threads']}",
        f"load     {report['load_seconds']:.2f} s",
        "",
        f"{'phase':<10}{'requests':>9}{'tokens':>9}{'tokens/s':>11}{'per request':>13}",
    ]
    rows = [("prompt", prompt), *(("decoding", x) for x in (decoding, *report["concurrent"]))]
    for name, row in rows:
        requests, rate = row["requests"], row["tokens_per_second"]
        lines.append(
            f"{name:<10}{requests:>9}{row['tokens']:>9}{rate:>11.1f}{rate / requests:>13.1f}"
        )
    return "\n".join(map(printable, lines))


def _as_text(report: dict[str, Any]) -> str:
    shapes = (f"{name} {format_shape(shape)}" for name, shape in report["shapes"].items())
    lines = [
        f"model    {report['model']}",
        f"inputs   {', '.join(shapes)}",
        f"cpu      {report['cpu']}",
        f"threads  {report['threads']}",
        f"errors   against {report['reference']}" if report["reference"] else "errors   unchecked",
        "",
        f"{'engine':<13}{'version':<12}{'ms':>10}{'error':>11}{'speed-up':>10}",
    ]
    for name, row in report["engines"].items():
        error = "" if row["error"] is None else f"{row['error']:.1e}"
        error = "reference" if name == report["reference"] else error
        speedup = "" if name == PLAIT else f"{row['speedup']:.2f}x"
        lines.append(f"{name:<13}{row['version']:<12}{row['ms']:>10.3f}{error:>11}{speedup:>10}")
    if len(engines := report["engines"]) > 1:
        precision = report["precision"]
        unasked = engines.keys() - {PLAIT, *(() if precision == "int8" else ("openvino", *EAGER))}
        if precision != "f32" and unasked:
            asked = "Plait was" if precision == "int8" else "Plait and OpenVINO were"
            lines += ["", f"Only {asked} asked for {precision}."]
        lines += ["", "The speed-up is the engine's time over Plait's: above 1, Plait is faster."]
    return "\n".join(printable(line.rstrip()) for line in lines)
