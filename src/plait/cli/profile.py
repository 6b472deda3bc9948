"""`plait profile`: where a call's time and memory go."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from plait.cli import flags
from plait.loading.model_files import warm_model
from plait.support.options import Options


def profile(
    options: Options,
    model: flags.Source,
    shape: flags.Shape = None,
    inputs: flags.Inputs = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Save a Chrome trace, for Perfetto."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Time one call, by cluster and by kernel."""
    loaded, feeds = warm_model(model, shape, inputs, options)
    report = loaded.profile(feeds)
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    if output:
        report.save(output)
