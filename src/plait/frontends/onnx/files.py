"""Reads ONNX files and the tensors in and beside them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from plait.frontends.common.external_data import data_file
from plait.ir import Array, DType, elements
from plait.support.errors import ModelError
from plait.support.files import leaves_folder
from plait.support.limits import MAX_UNSTORED_BYTES
from plait.support.resources import allowed_threads
from plait.support.thread_map import thread_map

_CACHE_LINE = 64


def read_model(path: Path) -> onnx.ModelProto:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read the model {str(path)!r}: {error.strerror}") from None
    except ValueError as error:
        raise ModelError(f"{str(path)!r} is not the name of a file: {error}") from None
    return parse_model(content, repr(str(path)))


def parse_model(content: bytes, label: str) -> onnx.ModelProto:
    _refuse_pointer(content, label)
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise ModelError(f"{label} is not an ONNX model, or is truncated or damaged") from None
    # A file cut between two fields still parses. The opsets are written after the graph.
    if not model.HasField("graph") or not model.opset_import:
        raise ModelError(f"{label} is not an ONNX model, or is empty or truncated")
    return model


def _refuse_pointer(content: bytes, label: str) -> None:
    if content.startswith(b"version https://git-lfs"):
        raise ModelError(f"{label} is a Git LFS pointer: fetch its content with `git lfs pull`")


def element_type(code: int) -> DType:
    if code == onnx.TensorProto.UNDEFINED or code not in onnx.TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type")
    dtype: DType = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    return dtype


def read_tensor(tensor: onnx.TensorProto, folder: Path | None) -> Array:
    """A tensor's data. External data is looked for in `folder`."""
    dtype = element_type(tensor.data_type)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {list(tensor.dims)}")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = _read_external(tensor, dtype, folder)
        else:
            data = onnx.numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ModelError(f"tensor {tensor.name!r} is damaged: {error}") from None
    # Any byte but zero is true in a file. Generated code relies on it being one.
    return np.asarray(data.view(np.uint8) != 0) if dtype.kind == "b" else data


def read_tensors(tensors: Sequence[onnx.TensorProto], folder: Path | None) -> dict[str, Array]:
    """Threads share the external ones, whose time goes into the kernel's finding fresh pages."""
    read = partial(read_tensor, folder=folder)
    is_external = any(t.data_location == t.EXTERNAL for t in tensors)
    arrays = thread_map(read, tensors, allowed_threads()) if is_external else map(read, tensors)
    return {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}


def read_sparse(tensor: onnx.SparseTensorProto, folder: Path | None) -> Array:
    values, indices = read_tensor(tensor.values, folder), read_tensor(tensor.indices, folder)
    try:
        dense = np.zeros(tensor.dims, values.dtype)
        dense.flat[
            indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        ] = values
    except (IndexError, TypeError, ValueError, MemoryError) as error:
        raise ModelError(f"tensor {tensor.values.name!r} is damaged: {error}") from None
    return dense


def unstored_bytes(body: onnx.GraphProto | onnx.FunctionProto) -> int:
    """Of its sparse and external tensors. Any number of the latter may name the same bytes."""
    attributes = [attribute for node in body.node for attribute in node.attribute]
    attributes += getattr(body, "attribute_proto", ())
    dense = [*getattr(body, "initializer", ()), *(each.t for each in attributes)]
    sparse = [each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")]
    total = sum(_bytes(t.dims, t.data_type) for t in dense if t.data_location == t.EXTERNAL)
    for tensor in (*getattr(body, "sparse_initializer", ()), *sparse):
        name, shape = tensor.values.name, list(tensor.dims)
        if (size := _bytes(shape, tensor.values.data_type)) > MAX_UNSTORED_BYTES:
            raise ModelError(f"the sparse tensor {name!r}, of shape {shape}, is too large")
        total += size
    return total


def _bytes(shape: Sequence[int], code: int) -> int:
    return max(math.prod(shape), 0) * element_type(code).itemsize


def tensors_in(message: Any) -> Iterator[onnx.TensorProto]:
    """Wherever they are: in graphs, attributes, functions and sparse tensors."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for inner in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from tensors_in(inner)


def embedded(node: onnx.NodeProto, folder: Path | None) -> onnx.NodeProto:
    """A copy that holds its own data, which onnx would look for in the working directory."""
    node = deepcopy(node)
    for tensor in tensors_in(node):
        if tensor.data_location == tensor.EXTERNAL:
            tensor.CopyFrom(onnx.numpy_helper.from_array(read_tensor(tensor, folder), tensor.name))
    return node


def external_location(tensor: onnx.TensorProto) -> str:
    """The relative path of a tensor's external data."""
    location = next((e.value for e in tensor.external_data if e.key == "location"), "")
    if not isinstance(location, str):
        raise ModelError(f"tensor {tensor.name!r} is damaged: {location!r} is not text")
    if not location or leaves_folder(location):
        raise ModelError(
            f"tensor {tensor.name!r} must keep its data inside the model's folder, "
            f"but names {location!r}"
        )
    return location


def _read_external(tensor: onnx.TensorProto, dtype: DType, folder: Path | None) -> Array:
    location = external_location(tensor)
    if folder is None:
        raise ModelError(
            f"tensor {tensor.name!r} keeps its data in {location!r}: "
            "load the model by its path, so that the file can be found"
        )
    if dtype.kind == "O":
        raise ValueError("strings cannot be external data")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    offset, count = int(entries.get("offset", 0)), math.prod(tensor.dims)
    width = elements.bit_width(dtype)
    length = (count * width + 7) // 8
    if offset < 0 or int(entries.get("length", length)) != length:
        raise ValueError(f"it takes {length} bytes, but its data is described as {entries}")
    label = repr(str(folder / location))
    try:
        with data_file(folder, location).open("rb") as file:
            _refuse_pointer(file.read(64), label)
            if (found := os.fstat(file.fileno()).st_size) < offset + length:
                raise ModelError(
                    f"{label} is truncated: tensor {tensor.name!r} "
                    f"ends at byte {offset + length}, but the file has {found}"
                )
            file.seek(offset)
            # Aligned, so that a backend can keep it as it is.
            room = np.empty(length + _CACHE_LINE, np.uint8)
            content = room[-room.ctypes.data % _CACHE_LINE :][:length]
            content = content[: file.readinto(content.data)]
    except OSError as error:
        raise ModelError(f"cannot read the model's data {label}: {error.strerror}") from None
    if width < 8:
        packed = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims)
        packed.raw_data = content.tobytes()
        unpacked: Array = onnx.numpy_helper.to_array(packed)
        return unpacked
    return content.view(dtype).reshape(tensor.dims)
