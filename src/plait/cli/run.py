"""`plait run`: a model over a file of text or tensors, into a table."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from plait.cli import arrays, flags
from plait.cli.inference.destination import Destination
from plait.cli.inference.lines import SUFFIXES as TEXT_SUFFIXES
from plait.cli.inference.lines import read_lines
from plait.cli.inference.pooling import Finish, Pool
from plait.cli.inference.tensors import infer_tensors
from plait.cli.inference.text import infer_text
from plait.cli.inference.tokens import load_tokenizer
from plait.cli.messages import counted, say
from plait.cli.source import load_model, locate
from plait.errors import InputError


def run(
    model: flags.Source,
    data: Annotated[
        Path, Argument(metavar="INPUT", help="Lines of text (.txt), or tensors (.npy, .npz).")
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .parquet or .npz file to write.")
    ],
    pool: Annotated[
        Pool | None, Option(help="Make one vector of each row's token vectors.")
    ] = None,
    normalize: Annotated[bool, Option("--normalize", help="Scale vectors to unit length.")] = False,
    max_length: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Cut lines at N tokens. By default, the model's limit."),
    ] = None,
    tokenizer: Annotated[
        Path | None, Option(metavar="FILE", help="A tokenizer.json, in place of the model's own.")
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The text's encoding. By default, UTF-8.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing output.")] = False,
    backends: flags.Backends = "cpu",
    strict: flags.Strict = False,
    threads: flags.Threads = None,
    placement: flags.Placement = "priority",
    pin: flags.Pin = None,
    executor: flags.Executor = None,
    cache_dir: flags.CacheDir = None,
    batch_size: flags.BatchSize = None,
    workers: flags.Workers = 0,
) -> None:
    """Run a model over a file, and write one row for each line or item of the batch."""
    started = time.perf_counter()
    destination = Destination.checked(output, overwrite)
    finish = Finish(pool, normalize)
    options = flags.as_options(
        backends, strict, threads, placement, pin, executor, cache_dir, batch_size, workers
    )

    # The input is read first, since a download and a compilation take much longer to fail.
    if data.suffix.lower() in TEXT_SUFFIXES:
        lines = read_lines(data, encoding or "utf-8")
        files = locate(model)
        with load_model(files.path, options) as loaded:
            table = infer_text(loaded, lines, load_tokenizer(files, tokenizer), max_length, finish)
    elif data.suffix.lower() in arrays.SUFFIXES:
        text_flags = {"--max-length": max_length, "--tokenizer": tokenizer, "--encoding": encoding}
        if given := [flag for flag, value in text_flags.items() if value is not None]:
            raise InputError(f"{given[0]} is for text, but {str(data)!r} holds tensors")
        tensors = arrays.read_arrays(data)
        with load_model(locate(model).path, options) as loaded:
            feeds = arrays.as_feeds(tensors, loaded.inputs)
            table = infer_tensors(loaded, feeds, finish, trim=destination.holds_lists)
    else:
        raise InputError(f"cannot read {str(data)!r}: expected a .txt, .npy or .npz file")

    destination.write(table)
    written = counted(table.rows, "row") if table.rows is not None else "the outputs"
    say(f"Wrote {written} to {output} in {time.perf_counter() - started:.1f} s.")
