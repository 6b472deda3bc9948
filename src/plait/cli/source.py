"""Finds a model and its side files, such as its tokenizer, on disk or on the hub."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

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


def load_model(path: Path, options: Options) -> Model:
    """`plait.load`, for options that have been checked already."""
    return open_model(Origin.of(path, options))


def warm_model(
    source: str, shapes: list[str] | None, inputs: Path | None, options: Options
) -> tuple[Model, dict[str, Array]]:
    """A model that is ready for the inputs that the flags ask for, and those inputs."""
    # Imported here, because they bring in onnx, which is slow to load.
    from plait.cli.feeds import feeds_for
    from plait.formats.onnx import import_model

    path = locate(source).path
    feeds = feeds_for(import_model(path), shapes, inputs)
    model = load_model(path, options)
    model.warmup(feeds)
    return model, feeds
