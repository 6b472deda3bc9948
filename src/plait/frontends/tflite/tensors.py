"""Reads one tensor: its type, its quantisation, and its data, which may be packed or sparse."""

from __future__ import annotations

import math

import numpy as np

from plait.frontends.tflite import schema
from plait.frontends.tflite.contents import Quantisation, Tensor
from plait.frontends.tflite.flatbuffer import Table, damaged
from plait.ir import Array
from plait.support.errors import ModelError, UnsupportedError
from plait.support.limits import MAX_FOOTPRINT, MAX_RANK, MAX_UNSTORED_BYTES

_INDEX_CODES = {1: "i", 2: "H", 3: "B"}


def read_tensor(table: Table, name: str, stored: Array) -> Tensor:
    code = table.number(1, "b")
    element, shape = schema.ELEMENT_TYPES.get(code, f"number {code}"), table.integers(0)
    _require(len(shape) <= MAX_RANK, name, f"has {len(shape)} axes")
    span = math.prod(max(size, 1) for size in shape)
    _require(min(shape, default=0) >= 0 and 8 * span <= MAX_FOOTPRINT, name, f"has shape {shape}")
    signature = table.integers(7)
    _require(len(signature) in (0, len(shape)), name, f"has the shapes {shape} and {signature}")
    dynamic = frozenset(axis for axis, size in enumerate(signature) if size < 0)
    is_variable = bool(table.number(5, "?"))
    try:
        schema.held_as(element)
        if table.number(10, "I"):
            raise UnsupportedError("data in another file is not supported")
        quantisation = _quantisation(table.table(4), name, element, shape)
    except UnsupportedError as error:
        return Tensor(name, element, shape, dynamic, obstacle=str(error))

    data = None
    if sparsity := table.table(6):
        data = _dense(sparsity, name, element, shape, stored)
    elif stored.size:
        data = _elements(name, element, math.prod(shape), stored).reshape(shape)
    return Tensor(name, element, shape, dynamic, data, quantisation, is_variable)


def _require(condition: object, name: str, complaint: str) -> None:
    if not condition:
        raise damaged(f"the tensor {name!r} {complaint}")


def _quantisation(
    table: Table | None, name: str, element: str, shape: tuple[int, ...]
) -> Quantisation | None:
    if table is None or "int" not in element:
        return None
    if table.number(4, "B"):
        raise UnsupportedError("block-wise, multi-axis and custom quantisation are not supported")
    scales, zero_points, axis = table.array(2, "f"), table.array(3, "q"), table.number(6, "i")
    # Converters write a scale of zero for plain integers.
    if not scales.view(np.uint32).any():
        return None
    _require(np.isfinite(scales).all() and scales.min() >= 0, name, "has an impossible scale")
    counts = f"has {scales.size} scales and {zero_points.size} zero points"
    _require(zero_points.size in (1, scales.size), name, counts)
    in_range = zero_points.min() >= -(2**31) and zero_points.max() < 2**31
    _require(in_range, name, "has a huge zero point")
    if scales.size == 1 or len(shape) == 1:  # A bias may name the axis of its filters.
        axis = 0
    fits = scales.size == 1 or (0 <= axis < len(shape) and shape[axis] == scales.size)
    _require(fits, name, f"has {scales.size} scales for axis {axis} of the shape {shape}")
    return Quantisation(scales, np.resize(zero_points, scales.size), axis)


def _elements(name: str, element: str, count: int, stored: Array) -> Array:
    dtype = schema.held_as(element)
    bits = schema.PACKED_BITS.get(element, 8 * dtype.itemsize)
    size = (count * bits + 7) // 8
    _require(size <= stored.size, name, f"needs {size} bytes, and has {stored.size}")
    stored = stored[:size]
    if bits < 8:
        # Each field goes to the top of a byte, so that the shift down extends its sign.
        raised = stored[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return np.asarray(raised.view(dtype) >> 8 - bits).reshape(-1)[:count]
    return stored != 0 if element == "bool" else np.require(stored.view(dtype), requirements="A")


def _dense(table: Table, name: str, element: str, shape: tuple[int, ...], stored: Array) -> Array:
    """The stored elements are the leaves of a tree, with a level for each axis and each block's."""
    order, blocked, levels = table.integers(0), table.integers(1), table.tables(2)
    rank, depth = len(shape), len(shape) + len(blocked)
    _require(
        sorted(order) == list(range(depth))
        and len(levels) == depth
        and len(set(blocked) & set(range(rank))) == len(blocked),
        name,
        "has sparse levels that do not match its axes",
    )
    dtype = schema.held_as(element)
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > MAX_UNSTORED_BYTES:
        raise ModelError(f"the sparse tensor {name!r}, of shape {shape}, is too large")
    extents = [*shape, *(levels[order.index(axis)].number(1, "i") for axis in range(rank, depth))]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for axis, block in zip(blocked, extents[rank:], strict=True):
        _require(block > 0 and shape[axis] % block == 0, name, f"has blocks of size {block}")
        strides.append(strides[axis])
        extents[axis], strides[axis] = shape[axis] // block, strides[axis] * block

    # No level has more nodes than the file has leaves for, or segments for at a later level.
    most = 4 * stored.size + sum(sparse_indices(level, 2).size for level in levels)
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.number(0, "b") == 0:
            fits = level.number(1, "i") == extents[axis] and places.size * extents[axis] <= most
            _require(fits or not places.size, name, "has a dense level of the wrong size")
            steps = np.arange(extents[axis] if places.size else 0) * strides[axis]
            places = (places[:, None] + steps).reshape(-1)
            continue
        segments, indices = sparse_indices(level, 2), sparse_indices(level, 4)
        _require(
            segments.size == places.size + 1
            and (segments[0], segments[-1]) == (0, indices.size)
            and (np.diff(segments) >= 0).all()
            and ((indices >= 0) & (indices < extents[axis])).all(),
            name,
            "has sparse indices that are out of range",
        )
        places = np.repeat(places, np.diff(segments)) + indices * strides[axis]
    values = _elements(name, element, places.size, stored)
    dense = np.zeros(shape, dtype)
    dense.reshape(-1)[places] = values
    return dense


def sparse_indices(level: Table, slot: int) -> Array:
    code, vector = _INDEX_CODES.get(level.number(slot, "B")), level.table(slot + 1)
    return vector.array(0, code).astype(np.int64) if code and vector else np.zeros(0, np.int64)
