"""Parses an ONNX file without its large weights, which protobuf would copy three times.

Each is described as external data that lies in the model's own file, and is read from there once.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from plait.frontends.common.external_data import data_file
from plait.frontends.onnx import files
from plait.ir import elements
from plait.support.errors import ModelError
from plait.support.interrupts import reraise_interrupt

_LARGE_BYTES = 64 << 10
# Protobuf's wire types. A field's key is its number and then three bits of its type.
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | _DELIMITED
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER << 3 | _DELIMITED
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER << 3 | _DELIMITED


class _Span(NamedTuple):
    start: int
    stop: int


def read_without_weights(path: Path) -> onnx.ModelProto:
    """An unusual file is parsed whole, which also says what is wrong with it."""
    try:
        with data_file(path.parent, path.name).open("rb") as file:  # As the weights will be.
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with content:
            model = _model(content, path.name)
        if model.opset_import:
            return model
    except (OSError, ValueError, IndexError, DecodeError, ModelError) as error:
        reraise_interrupt(error)
    return files.read_model(path)


def _model(content: mmap.mmap, location: str) -> onnx.ModelProto:
    rest, (graph,) = _split(content, _Span(0, len(content)), _GRAPH)
    model: onnx.ModelProto = onnx.ModelProto.FromString(rest)
    rest, initializers = _split(content, graph, _INITIALIZER)
    model.graph.MergeFromString(rest)
    model.graph.initializer.extend(_tensor(content, each, location) for each in initializers)
    return model


def _tensor(content: mmap.mmap, span: _Span, location: str) -> onnx.TensorProto:
    if span.stop - span.start >= _LARGE_BYTES:
        rest, found = _split(content, span, _RAW_DATA)
        tensor: onnx.TensorProto = onnx.TensorProto.FromString(rest)
        if len(found) == 1 and _is_plain(tensor, found[0].stop - found[0].start):
            tensor.data_location = tensor.EXTERNAL
            tensor.external_data.add(key="location", value=location)
            tensor.external_data.add(key="offset", value=str(found[0].start))
            return tensor
    whole: onnx.TensorProto = onnx.TensorProto.FromString(content[span.start : span.stop])
    return whole


def _is_plain(tensor: onnx.TensorProto, size: int) -> bool:
    """Whether `size` bytes are just its elements."""
    if tensor.data_location or tensor.external_data or tensor.HasField("segment"):
        return False
    dtype = files.element_type(tensor.data_type)
    return dtype.kind != "O" and math.prod(tensor.dims) * elements.bit_width(dtype) == 8 * size


def _split(content: mmap.mmap, message: _Span, wanted: int) -> tuple[bytes, list[_Span]]:
    """A message without the fields that have one key, and where the values of those lie."""
    kept, values, since = [], [], message.start
    for start, key, value in _fields(content, message):
        if key == wanted:
            kept.append(content[since:start])
            values.append(value)
            since = value.stop
    return b"".join([*kept, content[since : message.stop]]), values


def _fields(content: mmap.mmap, message: _Span) -> Iterator[tuple[int, int, _Span]]:
    """The start, the key and the value of each."""
    start = message.start
    while start < message.stop:
        key, position = _varint(content, start)
        if key & 7 == _VARINT:
            _, stop = _varint(content, position)
        elif key & 7 == _DELIMITED:
            size, position = _varint(content, position)
            stop = position + size
        elif key & 7 in _FIXED_SIZES:
            stop = position + _FIXED_SIZES[key & 7]
        else:
            raise ValueError("a field has an unknown type")
        if stop > message.stop:
            raise ValueError("a field is cut short")
        yield start, key, _Span(position, stop)
        start = stop


def _varint(content: mmap.mmap, start: int) -> tuple[int, int]:
    """The number, and the position after it."""
    number = 0
    for count in range(10):
        byte = content[start + count]
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, start + count + 1
    raise ValueError("a number is too long")
