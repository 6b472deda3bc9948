"""Writes a table as Parquet or `.npz`."""

from __future__ import annotations

import math
import zipfile
from typing import Any, BinaryIO

import numpy as np

from plait.cli.inference.table import Column, Ragged, Table
from plait.errors import InputError
from plait.ir import Array

# Arrow's plain lists count their items in 32 bits, and readers hold a row group whole.
GROUP_BYTES = 64 << 20


def write_npz(table: Table, file: BinaryIO) -> None:
    # Not `np.savez`, which takes outputs named "file" or "allow_pickle" for its own arguments.
    with zipfile.ZipFile(file, "w") as archive:
        for name, column in table.columns().items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                array = _padded(column.rows) if isinstance(column, Ragged) else np.asarray(column)
                np.save(member, _storable(array), allow_pickle=False)


def _storable(array: Array) -> Array:
    """Neither format has objects, or types such as bfloat16, which float32 holds exactly."""
    if array.dtype.kind == "O":
        return array.astype(str)
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)


def _padded(rows: list[Array]) -> Array:
    largest = np.max([row.shape for row in rows], axis=0)
    padded = np.full((len(rows), *largest), "" if rows[0].dtype == object else 0, rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[tuple(map(slice, row.shape))] = row
    return padded


def write_parquet(table: Table, file: BinaryIO) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if table.rows is None:
        raise InputError(
            f"the outputs {list(table.outputs)} do not share a first axis, so they make no table: "
            "write a .npz file instead"
        )
    columns = table.columns()
    step = math.ceil(GROUP_BYTES / (1 + sum(map(_row_bytes, columns.values()))))

    def group(start: int) -> Any:
        rows = slice(start, start + step)
        return pa.table({name: _arrow(column, rows) for name, column in columns.items()})

    first = group(0)
    # Computed floats do not repeat, so a dictionary only costs time.
    with pq.ParquetWriter(file, first.schema, use_dictionary=False) as writer:
        writer.write_table(first)
        for start in range(step, table.rows, step):
            writer.write_table(group(start))


def _row_bytes(column: Column) -> int:
    if isinstance(column, Ragged):
        return max(row.nbytes for row in column.rows)
    return max(map(len, column)) if isinstance(column, list) else column[:1].nbytes


def _arrow(column: Column, rows: slice) -> Any:
    """Each axis past the first becomes a level of lists."""
    import pyarrow as pa

    if isinstance(column, list):
        return pa.array(column[rows], pa.string())
    if isinstance(column, Ragged):
        values = np.concatenate([row.ravel() for row in column.rows[rows]])
        shapes = np.array([row.shape for row in column.rows[rows]])
    else:
        part = column[rows]
        values, shapes = part.ravel(), np.tile(np.array(part.shape[1:], int), (len(part), 1))
    if values.dtype.kind == "c":
        raise InputError("Parquet has no complex numbers: write a .npz file instead")
    nested = pa.array(_storable(values))
    for axis in reversed(range(shapes.shape[1])):
        sizes = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        nested = pa.ListArray.from_arrays(pa.array(np.r_[0, sizes.cumsum()], pa.int32()), nested)
    return nested
