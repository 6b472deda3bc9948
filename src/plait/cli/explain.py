"""`plait explain`: what runs where, and why."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from plait.cli import flags
from plait.cli.source import warm_model


def explain(
    model: flags.Source,
    shape: flags.Shape = None,
    inputs: flags.Inputs = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Also save it: .json, .txt, or .dot."),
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
    """Show a model's clusters, their backends, and the reason for each choice."""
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
    explanation = loaded.explain(feeds)
    print(json.dumps(explanation.to_dict(), indent=2) if as_json else explanation)
    if output:
        explanation.save(output)
