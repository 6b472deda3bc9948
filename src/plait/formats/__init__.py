"""Readers of model files. Versions and format quirks end here.

Each importer is slow to load, and so is loaded only for a model of its own format.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from plait.errors import InputError

if TYPE_CHECKING:
    from plait.formats.onnx.importer import Source
    from plait.ir import Module


def import_model(
    source: Source,
    outputs: Sequence[str] = (),
    pins: Mapping[str, str] = {},
    signature: str | None = None,
) -> Module:
    """`outputs` names tensors of the outermost graph, to give in place of the model's own."""
    content = rereadable(source) if isinstance(source, str | os.PathLike) else source
    if isinstance(content, Path | bytes) and is_tflite(content):
        from plait.formats import tflite

        return tflite.import_model(content, outputs, pins, signature)

    from plait.formats import onnx

    module = onnx.import_model(content, outputs, pins)
    # Only now is it known to be an ONNX model, and not a damaged or missing file.
    if signature is not None:
        raise InputError(
            f"signature is {signature!r}, but an ONNX model has one entry point: leave it out"
        )
    return module


def is_tflite(source: Path | bytes) -> bool:
    """By its content. A file's name counts too, so that a damaged one is refused as what it was."""
    if isinstance(source, bytes):
        return source[4:8] == b"TFL3"
    if source.suffix.lower() == ".tflite":
        return True
    if not os.path.isfile(source):
        return False
    try:
        with source.open("rb") as file:
            return is_tflite(file.read(8))
    except OSError:
        return False  # Importing it says what is wrong.


def rereadable(name: str | os.PathLike[str]) -> Path | bytes:
    """The path, or the content of a pipe, which can be read only once."""
    path = Path(name)
    return path.read_bytes() if os.path.exists(path) and path.is_fifo() else path


def is_address(source: object) -> bool:
    """Whether it names a model on the hub."""
    return isinstance(source, str) and source.startswith("hf://")
