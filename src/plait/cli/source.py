"""Finds a model and its side files, such as its tokenizer, on disk or on the hub."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from plait.errors import ModelError
from plait.formats import hub, is_address
from plait.ir import Array
from plait.model import Model, open_model
from plait.options import Options
from plait.origin import Origin


@dataclass(frozen=True)
class LocalModel:
    path: Path

    def side_file(self, name: str) -> Path | None:
        """Beside the model, or above its `onnx` folder. Any higher, it may be another model's."""
        # Links stay unresolved: in a hub cache, side files lie beside the link.
        folder = Path(os.path.abspath(self.path)).parent
        folders = [folder, folder.parent] if folder.name.lower() == "onnx" else [folder]
        return next((path for f in folders if os.path.isfile(path := f / name)), None)


ModelFiles = LocalModel | hub.HubModel


def locate(source: str) -> ModelFiles:
    return hub.open_model(source) if is_address(source) else LocalModel(Path(source))


def origin_of(source: str, files: ModelFiles, options: Options) -> Origin:
    """It keeps a hub address, from which another machine can fetch the model."""
    return replace(Origin.of(files.path, options), address=source if is_address(source) else None)


def find_config(places: Iterable[ModelFiles], name: str) -> dict[str, Any]:
    """The first side file of this name, or no settings if there is none."""
    path = next(filter(None, (files.side_file(name) for files in places)), None)
    return read_config(path) if path else {}


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the configuration {str(path)!r}: {error}") from None
    if not isinstance(config, dict):
        raise ModelError(f"the configuration {str(path)!r} is not a JSON object")
    return config


def load_model(path: Path, options: Options) -> Model:
    """`plait.load`, for options that have been checked already."""
    return open_model(Origin.of(path, options))


def warm_model(
    source: str, shapes: list[str] | None, inputs: Path | None, options: Options
) -> tuple[Model, dict[str, Array]]:
    """A model that is ready for the inputs that the flags ask for, and those inputs."""
    # Imported here, because it brings in the ops, which are slow to load.
    from plait.cli.feeds import feeds_for

    origin = Origin.of(locate(source).path, options)
    feeds = feeds_for(origin.read(), shapes, inputs)
    model = open_model(origin)
    model.warmup(feeds)
    return model, feeds
