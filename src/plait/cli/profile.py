"""`plait profile`: where a call's time and memory go."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from plait.cli import flags
from plait.cli.source import warm_model


def profile(
    model: flags.Source,
    shape: flags.Shape = None,
    inputs: flags.Inputs = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Save a Chrome trace, for Perfetto."),
    ] = None,
    as_json: flags.Json = False,
    backends: flags.Backends = "cpu",
    strict: flags.Strict = False,
    threads: flags.Threads = None,
    placement: flags.Placement = "priority",
    pin: flags.Pin = None,
    executor: flags.Executor = None,
    cache_dir: flags.CacheDir = None,
    batch_size: flags.BatchSize = None,
    batch_axes: flags.BatchAxes = None,
    workers: flags.Workers = 0,
) -> None:
    """Time one call, by cluster and by kernel."""
    options = flags.as_options(
        backends,
        strict,
        threads,
        placement,
        pin,
        executor,
        cache_dir,
        batch_size,
        workers,
        batch_axes,
    )
    loaded, feeds = warm_model(model, shape, inputs, options)
    report = loaded.profile(feeds)
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    if output:
        report.save(output)
