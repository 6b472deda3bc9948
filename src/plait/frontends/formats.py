"""The table of model formats. A new format is one function here, under `@reads`.

Each importer is slow to load, and so is loaded only for a model of its own format.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.frontends.common.detection import is_exported, is_pt2, is_tflite
from plait.frontends.common.external_data import onnx_locations
from plait.frontends.torch.frozen import Frozen, imported
from plait.frontends.weights.safetensors import CONFIG, is_safetensors, shard_names
from plait.ir import Module

Importer = Callable[[Any, Sequence[str], Mapping[str, str], str | None], Module]


@dataclass(frozen=True)
class Format:
    name: str
    recognises: Callable[[Any], bool]
    importer: Importer  # It takes the source, the outputs, the pins and the signature.
    has_signatures: bool = False
    # The files that a model's own names, as its external data or its shards.
    data_files: Callable[[Path], list[str]] = lambda path: []
    side_files: tuple[str, ...] = ()  # Those beside it that always shape the graph.


FORMATS: list[Format] = []


def reads(
    name: str, recognises: Callable[[Any], bool], **traits: Any
) -> Callable[[Importer], None]:
    return lambda importer: FORMATS.append(Format(name, recognises, importer, **traits))


def format_of(source: object) -> Format:
    """The first that recognises it."""
    return next(each for each in FORMATS if each.recognises(source))


@reads("a TFLite model", is_tflite, has_signatures=True)
def _tflite(
    source: Any, outputs: Sequence[str], pins: Mapping[str, str], key: str | None
) -> Module:
    from plait.frontends.tflite import import_model

    return import_model(source, outputs, pins, key)


@reads("an exported program", lambda x: is_pt2(x) or is_exported(x) or isinstance(x, Frozen))
def _torch(source: Any, outputs: Sequence[str], pins: Mapping[str, str], _: str | None) -> Module:
    return imported(source, pins).giving(outputs)


@reads("weights", is_safetensors, has_signatures=True, data_files=shard_names, side_files=(CONFIG,))
def _safetensors(
    source: Any, outputs: Sequence[str], pins: Mapping[str, str], key: str | None
) -> Module:
    from plait.frontends.architectures.importer import import_model

    return import_model(source, outputs, pins, key)


# Last, since ONNX files have no identifier. Its importer says what is wrong with anything else.
@reads("an ONNX model", lambda _: True, data_files=onnx_locations)
def _onnx(source: Any, outputs: Sequence[str], pins: Mapping[str, str], _: str | None) -> Module:
    from plait.frontends.onnx import import_model

    return import_model(source, outputs, pins)
