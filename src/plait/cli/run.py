"""`plait run`: a model over text, images or tensors, into a table."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from plait.cli import flags
from plait.cli.messages import as_flags, progress, say
from plait.support.errors import InputError
from plait.support.options import Options
from plait.tasks.batch_job.csv_records import Quoting
from plait.tasks.batch_job.destination import claim
from plait.tasks.batch_job.input_files import TABLES, TEXTS, Inputs, Kind, find_inputs
from plait.tasks.batch_job.readers import Reader
from plait.tasks.batch_job.request import Request
from plait.tasks.batch_job.stream import run_here, run_on_ray
from plait.tasks.batch_job.task_choice import asked_task
from plait.tasks.generation.choices import Choices
from plait.tasks.images.preprocessing import Resample
from plait.tasks.postprocessing.entities import Aggregation
from plait.tasks.postprocessing.pooling import Pool
from plait.tasks.postprocessing.top_k import Scores
from plait.tasks.recipe import Recipe, Task
from plait.tasks.reporting import Reporter, counted

_RAY_ADDRESS = re.compile(r"auto|local|ray://.+|[^-/][^/]*:\d+")
# The inputs that flags are for: in words, by kind, and the flags.
_PURPOSES = (
    ("text and images", (*TEXTS, Kind.IMAGES), ("skip_errors", "ray", "task classify")),
    ("text", TEXTS, ("max_length", "tokenizer", "prompt", "prompt_name", "aggregation")),
    ("text", TEXTS, ("task embed", "task rerank", "task tag", "task generate")),
    ("text", TEXTS, tuple(vars(Choices()))),
    ("text files", (Kind.LINES, Kind.CSV, Kind.JSON_LINES), ("encoding",)),
    ("tables, with --column", TABLES, ("keep",)),
    ("tables", TABLES, ("column",)),
    ("CSV and Excel", (Kind.CSV, Kind.EXCEL), ("header_line",)),
    ("CSV", (Kind.CSV,), ("delimiter", "quoting")),
    ("Excel", (Kind.EXCEL,), ("sheet",)),
    ("images", (Kind.IMAGES,), ("preprocessor", "resize", "resample", "crop")),
    ("images", (Kind.IMAGES,), ("rescale", "mean", "std")),
)


class RunCommand(flags.Command):
    """Typer has no option whose value may be left out, so a bare `--ray` gets an empty one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        filled = [
            "--ray=" if word == "--ray" and not _RAY_ADDRESS.fullmatch(following) else word
            for word, following in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, filled)


def _valued(metavar: str, help: str, *names: str, **limits: Any) -> Any:
    return Option(*names, metavar=metavar, help=help, **limits)


def run(
    options: Options,
    model: flags.Source,
    data: Annotated[
        list[str],
        Argument(
            metavar="INPUT",
            help="Files, folders or globs: images, text (.txt), tables (.csv, .tsv, .xlsx, "
            ".jsonl, .parquet) or tensors (.npy, .npz).",
        ),
    ],
    output: Annotated[
        Path, _valued("FILE", "A .parquet, .jsonl, .csv, .tsv or .npz file.", "--output", "-o")
    ],
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an existing output, or an unfinished run.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Finish a run that was stopped.")] = False,
    skip_errors: Annotated[
        bool, Option("--skip-errors", help="Record bad rows in an error column, and go on.")
    ] = False,
    ray: Annotated[
        str | None, _valued("[ADDRESS]", "Run the model on Ray: with no address, a local one.")
    ] = None,
    task: Annotated[
        Task | None, Option(help="What to compute. By default, what the model's files state.")
    ] = None,
    pool: Annotated[
        Pool | None, Option(help="How token vectors become one. By default, as modules.json says.")
    ] = None,
    normalize: Annotated[bool, Option("--normalize", help="Scale vectors to unit length.")] = False,
    top: Annotated[int | None, _valued("K", "Write the K best labels and scores.", min=1)] = None,
    labels: Annotated[Path | None, _valued("FILE", "The classes' names: lines, or JSON.")] = None,
    scores: Annotated[Scores | None, Option(help="How labels are scored. Usually softmax.")] = None,
    aggregation: Annotated[
        Aggregation | None, Option(help="How tagged tokens are joined into entities.")
    ] = None,
    column: Annotated[
        list[str] | None, _valued("NAME", "The column that holds the text. Twice for a pair.")
    ] = None,
    keep: Annotated[
        list[str] | None, _valued("NAME", "Copy this column to the output, or all. Repeatable.")
    ] = None,
    sheet: Annotated[str | None, _valued("NAME", "The sheet of an Excel workbook.")] = None,
    header_line: Annotated[
        int | None, _valued("N", "The line of a table's header, if it is in doubt.", min=1)
    ] = None,
    encoding: Annotated[str | None, _valued("NAME", "The text's encoding, if not UTF-8.")] = None,
    delimiter: Annotated[str | None, _valued("CHAR", "The CSV delimiter, if in doubt.")] = None,
    quoting: Annotated[
        Quoting | None, Option(help="Whether quotes enclose cells, as in CSV, or are text.")
    ] = None,
    tokenizer: Annotated[Path | None, _valued("FILE", "Another tokenizer.json.")] = None,
    max_length: Annotated[
        int | None, _valued("N", "Cut texts at N tokens. By default, the model's limit.", min=1)
    ] = None,
    prompt: Annotated[str | None, _valued("TEXT", "Put this before each text.")] = None,
    prompt_name: Annotated[str | None, _valued("NAME", "Use this prompt of the model's.")] = None,
    system: flags.System = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue each text, without the chat template.")
    ] = False,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = None,
    seed: flags.Seed = None,
    stop: Annotated[list[str] | None, _valued("TEXT", "End a reply at this. Repeatable.")] = None,
    schema: Annotated[Path | None, _valued("FILE", "A JSON schema that replies follow.")] = None,
    concurrency: Annotated[
        int | None, _valued("N", "The most replies that grow at once.", min=1)
    ] = None,
    preprocessor: Annotated[
        Path | None, _valued("FILE", "Another preprocessor_config.json.")
    ] = None,
    resize: Annotated[str | None, _valued("N|HxW", "Images' shortest edge, or their size.")] = None,
    resample: Annotated[Resample | None, Option(help="The filter for resizing.")] = None,
    crop: Annotated[str | None, _valued("N|HxW", "The size of a crop at the centre.")] = None,
    rescale: Annotated[float | None, _valued("FACTOR", "For pixels; usually 1/255.")] = None,
    mean: Annotated[str | None, _valued("R,G,B", "Subtracted from rescaled pixels.")] = None,
    std: Annotated[str | None, _valued("R,G,B", "What they are then divided by.")] = None,
) -> None:
    """Run a model over files, and write one row for each text, image or item of the batch."""
    given, started = dict(locals()), time.perf_counter()
    if ray is not None and (options.workers or "threads" not in options.automatic):
        raise InputError("--threads and --workers do not go with --ray, which shares out the cores")
    recipe, reader, used = read_flags(given)
    recipe = replace(
        recipe,
        generation=Choices(
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
            stop=tuple(stop) if stop else None,
            schema=schema,
            system=system,
            raw=raw or None,
            concurrency=concurrency,
        ),
    )
    asked_task(recipe, options)
    used |= vars(recipe.generation)
    used |= {"keep": keep or None, "skip_errors": skip_errors or None, "ray": ray}

    with claim(output, overwrite, resume) as destination:
        inputs = find_inputs(data, output, destination.journal.folder, bool(column))
        check_purposes(inputs, used)
        rows = Request(
            model=model,
            options=options,
            inputs=inputs,
            reader=reader,
            keep=tuple(keep or ()),
            recipe=recipe,
            skip_errors=skip_errors,
            runner=run_here if ray is None else partial(run_on_ray, ray or None),
            reporter=Reporter(progress, as_flags),
        ).fulfil(destination)
    written = "the outputs" if rows is None else counted(rows, "row")
    say(f"Wrote {written} to {output} in {time.perf_counter() - started:.1f} s.")


def read_flags(given: Mapping[str, Any]) -> tuple[Recipe, Reader, dict[str, Any]]:
    """Those for reading and preparing inputs. The last result is for `check_purposes`."""
    column, encoding = given["column"], given["encoding"]
    if given["prompt"] is not None and given["prompt_name"] is not None:
        raise InputError("--prompt and --prompt-name both set the prompt: pass one of them")
    if column and len(column) > 2:
        raise InputError(f"--column names one text, or the two of a pair; found {column}")

    steps = {
        "resize": given["resize"] and _size("--resize", given["resize"]),
        "resample": given["resample"],
        "crop": given["crop"] and _size("--crop", given["crop"], square=True),
        "rescale": given["rescale"],
        "mean": given["mean"] and _numbers("--mean", given["mean"]),
        "std": given["std"] and _numbers("--std", given["std"]),
    }
    recipe = Recipe(
        **{name: given[name] for name in vars(Recipe()) if name in given},
        image_overrides={name: value for name, value in steps.items() if value not in (None, "")},
    )
    layout = given["quoting"], given["sheet"], given["header_line"]
    reader = Reader(
        tuple(column or ()), encoding or "utf-8", _delimiter(given["delimiter"]), *layout
    )
    used = vars(recipe) | recipe.image_overrides | vars(reader)
    used |= {"column": column or None, "encoding": encoding, f"task {recipe.task}": recipe.task}
    return recipe, reader, used


def check_purposes(inputs: Inputs, used: Mapping[str, object]) -> None:
    """Refuse flags that would have no effect."""
    for purpose, kinds, names in _PURPOSES:
        for name in names:
            if used.get(name) is not None and inputs.kind not in kinds:
                found = f"{inputs.paths[0]!r} holds {inputs.kind}"
                raise InputError(f"--{name.replace('_', '-')} is for {purpose}, but {found}")


def _delimiter(flag: str | None) -> str | None:
    delimiter = "\t" if flag in ("tab", r"\t") else flag
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"--delimiter takes one character, or 'tab'; found {flag!r}")
    return delimiter


def _size(flag: str, text: str, square: bool = False) -> tuple[int, int] | int:
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[xX,]([1-9]\d*))?", text)):
        raise InputError(f"{flag} takes a size like 224, or 480x640 (height first); found {text!r}")
    return (int(match[1]), int(match[2] or match[1])) if match[2] or square else int(match[1])


def _numbers(flag: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise InputError(f"{flag} takes numbers like 0.5,0.5,0.5; found {text!r}") from None
