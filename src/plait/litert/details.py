"""A tensor's details. They repeat the file word for word, where the importer tidies it up."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from plait.frontends.tflite import schema
from plait.frontends.tflite.flatbuffer import Flatbuffer, Table
from plait.frontends.tflite.tensors import sparse_indices

Details: TypeAlias = dict[str, Any]

# Where it is not the type in which Plait holds the elements.
_TYPES = {
    "string": np.bytes_,
    "resource": np.object_,
    "variant": np.object_,
    "complex64": np.complex64,
    "complex128": np.complex128,
}
_DENSE = 0


def element_type(element: str) -> type | None:
    """None for one that is newer than Plait."""
    if element not in schema.ELEMENT_TYPES.values():
        return None
    return _TYPES.get(element) or schema.held_as(element).type


def tensor_tables(content: bytes) -> list[list[Table]]:
    """Those of each subgraph. The reader has accepted the file, so they may be read at will."""
    root = Flatbuffer(content, is_vetted=True).root
    return [subgraph.tables(0) for subgraph in root.tables(2)]


def details_of(table: Table, index: int, element: str, shape: tuple[int, ...]) -> Details:
    """`shape` is the tensor's present one."""
    parameters = _quantisation(table.table(4))
    scales, zero_points = parameters["scales"], parameters["zero_points"]
    is_per_tensor = scales.size == zero_points.size == 1
    return {
        "name": table.text(3),
        "index": index,
        "shape": _int32(shape),
        "shape_signature": _int32(table.integers(7) or shape),
        "dtype": element_type(element),
        "quantization": (scales.item(), zero_points.item()) if is_per_tensor else (0.0, 0),
        "quantization_parameters": parameters,
        "sparsity_parameters": _sparsity(sparsity) if (sparsity := table.table(6)) else {},
    }


def _quantisation(table: Table | None) -> Details:
    scales, zero_points, axis = np.zeros(0, np.float32), _int32(()), 0
    if table and table.view(2, "f").size:
        scales, axis = table.array(2, "f"), table.number(6, "i")
        zero_points = _int32(np.resize(table.view(3, "q"), scales.size))
    return {
        "scales": scales,
        "zero_points": zero_points,
        "quantized_dimension": axis,
        "block_size": 0,
    }


def _sparsity(table: Table) -> Details:
    def level(each: Table) -> Details:
        if (form := each.number(0, "b")) == _DENSE:
            return {"format": form, "dense_size": each.number(1, "i")}
        segments, indices = (_int32(sparse_indices(each, slot)) for slot in (2, 4))
        return {"format": form, "array_segments": segments, "array_indices": indices}

    blocked = table.integers(1)
    return {
        "traversal_order": _int32(table.integers(0)),
        **({"block_map": _int32(blocked)} if blocked else {}),
        "dim_metadata": list(map(level, table.tables(2))),
    }


def _int32(numbers: Any) -> np.ndarray[Any, Any]:
    return np.asarray(numbers).astype(np.int32)
