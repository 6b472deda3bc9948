"""Readers of model files. Versions and format quirks end here.

Each importer is slow to load, and so is loaded only for a model of its own format.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from plait.support.errors import InputError, reporting_memory

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from plait.frontends.onnx import importer
    from plait.frontends.torch.frozen import Frozen
    from plait.ir import Module

    Source: TypeAlias = importer.Source | ExportedProgram | Frozen


@reporting_memory()
def import_model(
    source: Source,
    outputs: Sequence[str] = (),
    pins: Mapping[str, str] = {},
    signature: str | None = None,
) -> Module:
    """`outputs` names tensors of the outermost graph, to give in place of the model's own."""
    content: Any = rereadable(source) if isinstance(source, str | os.PathLike) else source
    if isinstance(content, Path | bytes) and is_tflite(content):
        from plait.frontends import tflite

        return tflite.import_model(content, outputs, pins, signature)

    from plait.frontends.torch import frozen

    if is_pt2(content) or is_exported(content) or isinstance(content, frozen.Frozen):
        kind, module = "an exported program", frozen.imported(content, pins).giving(outputs)
    else:
        from plait.frontends import onnx

        kind, module = "an ONNX model", onnx.import_model(content, outputs, pins)
    # Only now is it known to be such a model, and not a damaged or missing file.
    if signature is not None:
        raise InputError(
            f"signature is {signature!r}, but {kind} has one entry point: leave it out"
        )
    return module


def is_pt2(source: object) -> bool:
    """A file counts by its name alone: reading one can run code, so it must not be disguised."""
    return isinstance(source, Path) and source.suffix.lower() == ".pt2"


def is_exported(source: object) -> TypeGuard[ExportedProgram]:
    export = sys.modules.get("torch.export")
    return export is not None and isinstance(source, export.ExportedProgram)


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
