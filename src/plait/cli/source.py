"""Finds a model and its side files, such as its tokenizer, on disk or on the hub."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from plait.formats import hub
from plait.model import Model
from plait.options import Options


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
    return hub.open_model(source) if hub.is_address(source) else LocalModel(Path(source))


def load_model(path: Path, options: Options) -> Model:
    """`plait.load`, for options that have been checked already."""
    # Imported here, because they bring in onnx and LLVM, which are slow to load.
    from plait.compiler import compile_module
    from plait.formats.onnx import import_model

    return Model(compile_module(import_model(path), options))
