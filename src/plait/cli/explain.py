"""`plait explain`: what runs where, and why."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from plait.cli import flags
from plait.loading.model_files import warm_model
from plait.support.options import Options


def explain(
    options: Options,
    model: flags.Source,
    shape: flags.Shape = None,
    inputs: flags.Inputs = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Also save it: .json, .txt, or .dot."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Show a model's clusters, their backends, and the reason for each choice."""
    loaded, feeds = warm_model(model, shape, inputs, options)
    explanation = loaded.explain(feeds)
    print(json.dumps(explanation.to_dict(), indent=2) if as_json else explanation)
    if output:
        explanation.save(output)
