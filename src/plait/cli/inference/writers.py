"""Writes a series of tables with the same columns as one file, holding few of them at a time."""

from __future__ import annotations

import json
import math
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO

import numpy as np

from plait.cli.inference.table import Column, Ragged, Table, storable
from plait.errors import InputError
from plait.ir import Array

# A row group is held whole, by its writer and by its readers.
GROUP_BYTES = 4 << 20

Form = tuple[np.dtype[Any], tuple[int, ...]]


def write_npz(tables: Iterable[Table], file: BinaryIO) -> None:
    """An array's header needs its shape, so the tables are read for that and for each column."""
    forms: dict[str, Form] = {}
    for table in tables:
        for name, column in table.columns().items():
            for block in _blocks(column):
                forms[name] = _grown(forms[name], block) if name in forms else _form(block)

    with zipfile.ZipFile(file, "w") as archive:
        for name, (dtype, shape) in forms.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for table in tables:
                    for block in _blocks(table.columns()[name]):
                        member.write(_padded(block, dtype, shape[1:]).tobytes())


def _blocks(column: Column) -> Iterator[Array]:
    """Arrays that make up the column when they are padded and joined along their first axis."""
    if isinstance(column, Ragged):
        return (storable(row[None]) for row in column.rows)
    if isinstance(column, list):
        return (np.array([text or ""]) for text in column)
    return iter([storable(column)])


def _form(block: Array) -> Form:
    return block.dtype, block.shape


def _grown(form: Form, block: Array) -> Form:
    dtype, (rows, *sizes) = form
    largest = map(max, sizes, block.shape[1:])
    return np.promote_types(dtype, block.dtype), (rows + len(block), *largest)


def _padded(block: Array, dtype: np.dtype[Any], row_shape: tuple[int, ...]) -> Array:
    if block.shape[1:] == row_shape:
        return np.ascontiguousarray(block, dtype)
    padded = np.zeros((len(block), *row_shape), dtype)
    padded[tuple(map(slice, block.shape))] = block
    return padded


def write_json_lines(tables: Iterable[Table], file: BinaryIO) -> None:
    for table in tables:
        rows, columns = _row_count(table), table.columns()
        for index in range(rows):
            record = {name: _json_value(column, index) for name, column in columns.items()}
            if table.failed is not None and table.failed[index]:
                record |= dict.fromkeys(table.outputs)
            file.write(f"{json.dumps(record, ensure_ascii=False, allow_nan=False)}\n".encode())


def _json_value(column: Column, index: int) -> Any:
    if isinstance(column, list):
        return column[index]
    value = storable(column.rows[index] if isinstance(column, Ragged) else column[index, ...])
    if value.dtype.kind == "c":
        raise InputError("JSON has no complex numbers: write a .npz file instead")
    if value.dtype.kind == "f" and not (is_finite := np.isfinite(value)).all():
        return np.where(is_finite, value, np.array(None)).tolist()
    return value.tolist()


def write_parquet(tables: Iterable[Table], file: BinaryIO) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pieces = chain.from_iterable(map(_arrow_pieces, tables))
    group = [next(pieces)]
    size = group[0].nbytes
    # Computed floats do not repeat, so a dictionary only costs time.
    with pq.ParquetWriter(file, group[0].schema, use_dictionary=False) as writer:
        for piece in pieces:
            if size + piece.nbytes > GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
            group.append(piece)
            size += piece.nbytes
        writer.write_table(pa.concat_tables(group))


def _arrow_pieces(table: Table) -> Iterator[Any]:
    """At least one, and none much larger than a row group."""
    import pyarrow as pa

    count, columns = _row_count(table), table.columns()
    step = math.ceil(GROUP_BYTES / (1 + sum(map(_row_bytes, columns.values()))))
    for start in range(0, max(count, 1), step):
        rows = slice(start, start + step)
        arrays = {name: _arrow(column, rows) for name, column in columns.items()}
        if table.failed is not None and (failed := table.failed[rows]).any():
            nulled = pa.array(np.arange(len(failed)), mask=failed)
            arrays |= {name: arrays[name].take(nulled) for name in table.outputs}
        yield pa.table(arrays)


def _row_count(table: Table) -> int:
    if table.rows is None:
        raise InputError(
            f"the outputs {list(table.outputs)} do not share a first axis, so they make no table: "
            "write a .npz file instead"
        )
    return table.rows


def _row_bytes(column: Column) -> int:
    if isinstance(column, list):
        return sum(len(text or "") for text in column) // len(column)
    if isinstance(column, Ragged):
        return sum(row.nbytes for row in column.rows) // len(column.rows)
    return column[:1].nbytes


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
    nested = pa.array(storable(values))
    for axis in reversed(range(shapes.shape[1])):
        sizes = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        nested = pa.ListArray.from_arrays(pa.array(np.r_[0, sizes.cumsum()], pa.int32()), nested)
    return nested
