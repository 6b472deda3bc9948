"""`plait explain` and `plait profile`: what runs where, and where a call's time and memory go."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from plait import Explanation, Profile
from plait.cli import flags
from plait.ir import Array
from plait.loading.model_source import ModelSource
from plait.model import Model, open_model
from plait.support.options import Options


def _output(help: str) -> Any:
    return Option("--output", "-o", metavar="FILE", help=help)


def explain(
    options: Options,
    model: flags.Source,
    shape: flags.Shape = None,
    inputs: flags.Inputs = None,
    output: Annotated[Path | None, _output("Also save it: .json, .txt, or .dot.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Show a model's clusters, their backends, and the reason for each choice."""
    loaded, feeds = _warm(model, shape, inputs, options)
    _show(loaded.explain(feeds), as_json, output)


def profile(
    options: Options,
    model: flags.Source,
    shape: flags.Shape = None,
    inputs: flags.Inputs = None,
    output: Annotated[Path | None, _output("Save a Chrome trace, for Perfetto.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Time one call, by cluster and by kernel."""
    loaded, feeds = _warm(model, shape, inputs, options)
    _show(loaded.profile(feeds), as_json, output)


def _warm(
    model: str, shape: list[str] | None, inputs: Path | None, options: Options
) -> tuple[Model, dict[str, Array]]:
    # Imported here, because it brings in the ops, which are slow to load.
    from plait.tools.sample_inputs import feeds_for

    source = ModelSource.of(model, options)
    feeds = feeds_for(source.read(), shape, inputs)
    loaded = open_model(source)
    loaded.warmup(feeds)
    return loaded, feeds


def _show(report: Explanation | Profile, as_json: bool, output: Path | None) -> None:
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    if output:
        report.save(output)
