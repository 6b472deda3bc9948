"""Writes a series of tables with the same columns as one file, holding few of them at a time."""

from __future__ import annotations

import json
import math
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, BinaryIO

import numpy as np

from plait.ir import Array
from plait.support.errors import InputError
from plait.support.limits import require_memory
from plait.support.text_tables import size
from plait.tasks.batch_job.cells import Cells
from plait.tasks.batch_job.table import Column, Ragged, Table, joined, storable

# A row group is held whole, by its writer and by its readers.
GROUP_BYTES = 4 << 20
# The most numbers that are Python's objects at once, on their way into JSON.
JSON_ELEMENTS = 1 << 16
# A padded array of at least these bytes, and so many times its content, is compressed or refused.
COMPRESSED_PADDING = 1 << 20, 4
REFUSED_PADDING = 2 << 30, 100
KEEP_RESULTS = (
    "write a .parquet or .jsonl file instead. To keep the results, rename the .partial folder to "
    "match, and pass `resume=`"
)

# A page holds whole rows. Its levels, its encoding and its compression each take a share.
_PARQUET_COPIES = 7
_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode

Form = tuple[np.dtype[Any], tuple[int, ...]]


def write_npz(tables: Iterable[Table], file: BinaryIO) -> None:
    """An array's header needs its shape, so the tables are read for that and for each column."""
    forms: dict[str, Form] = {}
    content: Counter[str] = Counter()
    for table in tables:
        for name, column in table.columns().items():
            for x in _blocks(column):
                forms[name] = _grown(forms[name], x) if name in forms else (x.dtype, x.shape)
                content[name] += x.nbytes
    methods = {name: _compression(name, form, content[name]) for name, form in forms.items()}

    with zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        for name, (dtype, shape) in forms.items():
            archive.compression = methods[name]
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                descr = np.lib.format.dtype_to_descr(dtype)
                header = {"descr": descr, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for table in tables:
                    for block in _blocks(table.columns()[name]):
                        member.write(_padded(block, dtype, shape[1:]).ravel().view(np.uint8).data)


def _compression(name: str, form: Form, content: int) -> int:
    """One long row pads all the others, and whoever loads the array pays for that in memory."""
    dtype, shape = form
    padded = math.prod(shape) * dtype.itemsize

    def exceeds(least: int, factor: int) -> bool:
        return padded > max(least, factor * content)

    if exceeds(*REFUSED_PADDING):
        raise InputError(
            f"a .npz file pads every row of {name!r} to the longest, which would turn "
            f"{size(content)} into {size(padded)}: {KEEP_RESULTS}"
        )
    return zipfile.ZIP_DEFLATED if exceeds(*COMPRESSED_PADDING) else zipfile.ZIP_STORED


def _blocks(column: Column) -> Iterator[Array]:
    """Arrays that make up the column when they are padded and joined along their first axis."""
    column = column.array() if isinstance(column, Cells) else column
    if isinstance(column, Ragged):
        return (storable(row[None]) for row in column.rows)
    if isinstance(column, list):
        return (np.array([text or ""]) for text in column)
    return iter([storable(column)])


def _grown(form: Form | None, block: Array) -> Form:
    if form is None:
        return block.dtype, block.shape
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
        rows = row_count(table)
        columns = {n: c.plain() if isinstance(c, Cells) else c for n, c in table.columns().items()}
        keys = {name: f"{_to_json(name)}: ".encode() for name in columns}
        for index in range(rows):
            is_failed, separator = table.failed is not None and table.failed[index], b"{"
            for name, column in columns.items():
                file.write(separator + keys[name])
                value = None if is_failed and name in table.outputs else _cell(column, index)
                file.writelines(map(str.encode, _json_pieces(value)))
                separator = b", "
            file.write(b"}\n")


def _cell(column: Array | Ragged | list[Any], index: int) -> Any:
    if isinstance(column, list):
        return column[index]
    return column.rows[index] if isinstance(column, Ragged) else column[index, ...]


def _json_pieces(value: Any) -> Iterator[str]:
    if not isinstance(value, np.ndarray):
        yield _to_json(value)
    elif value.size <= JSON_ELEMENTS:
        yield _to_json(as_json_value(value))
    else:
        step = JSON_ELEMENTS // (value.size // len(value))
        for start in range(0, len(value), step or 1):
            yield ", " if start else "["
            if step:
                yield _to_json(as_json_value(value[start : start + step]))[1:-1]
            else:
                yield from _json_pieces(value[start])
        yield "]"


def as_json_value(array: Array) -> Any:
    if names := array.dtype.names:
        fields = zip(*(as_json_value(array[name]) for name in names), strict=True)
        return [dict(zip(names, values, strict=True)) for values in fields]
    array = storable(array)
    if array.dtype.kind == "c":
        raise InputError("JSON and CSV have no complex numbers: write a .npz file instead")
    if array.dtype.kind == "f" and not (is_finite := np.isfinite(array)).all():
        return np.where(is_finite, array, np.array(None)).tolist()
    return array.tolist()


def write_parquet(tables: Iterable[Table], file: BinaryIO) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pieces = chain.from_iterable(map(_arrow_pieces, tables))
    group = [next(pieces)]
    held = group[0].nbytes
    # Statistics would copy the longest texts, and help a reader only with the rows' numbers.
    schema = group[0].schema
    numbers = [field.name for field in schema if pa.types.is_integer(field.type)]
    # Computed floats do not repeat, so a dictionary only costs time.
    with pq.ParquetWriter(file, schema, use_dictionary=False, write_statistics=numbers) as writer:
        for piece in pieces:
            if held + piece.nbytes > GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, held = [], 0
            group.append(piece)
            held += piece.nbytes
        writer.write_table(pa.concat_tables(group))


def _arrow_pieces(table: Table) -> Iterator[Any]:
    """At least one, and none much larger than a row group."""
    import pyarrow as pa

    count, columns = row_count(table), table.columns()
    sizes = np.zeros(count, int) + sum(map(_row_bytes, columns.values()))
    require_memory(
        _PARQUET_COPIES * int(sizes.max(initial=0)), "writing the largest row as Parquet"
    )
    # A row that is as large as a group is a piece by itself.
    groups, is_large = sizes.cumsum() // GROUP_BYTES, sizes >= GROUP_BYTES
    starts = np.flatnonzero((groups[1:] != groups[:-1]) | is_large[:-1]) + 1
    for start, end in pairwise([0, *starts.tolist(), count]):
        rows = slice(start, end)
        arrays = {name: _arrow(column, rows) for name, column in columns.items()}
        if table.failed is not None and (failed := table.failed[rows]).any():
            nulled = pa.array(np.arange(len(failed)), mask=failed)
            arrays |= {name: arrays[name].take(nulled) for name in table.outputs}
        yield pa.table(arrays)


def row_count(table: Table) -> int:
    if table.rows is None:
        raise InputError(
            f"the outputs {list(table.outputs)} do not share a first axis, so they make no table: "
            "write a .npz file instead"
        )
    return table.rows


def _row_bytes(column: Column) -> Array:
    """Of each row, or of any if all are alike."""
    if isinstance(column, Cells):
        return np.array(0)  # They come in pieces that are small enough.
    if isinstance(column, list):
        return np.array([len(text or "") for text in column])
    if isinstance(column, Ragged):
        return np.array([row.nbytes for row in column.rows])
    return np.array(column[:1].nbytes)


def _arrow(column: Column, rows: slice) -> Any:
    """Each axis past the first becomes a level of lists."""
    import pyarrow as pa

    if isinstance(column, list):
        return pa.array(column[rows], pa.string())
    if isinstance(column, Cells):
        return column.arrow()[rows]
    if isinstance(column, Ragged) and column.rows[0].dtype.names:
        dtype = column.rows[0].dtype
        record = pa.struct({name: pa.from_numpy_dtype(dtype[name]) for name in dtype.names or ()})
        return pa.array([row.tolist() for row in column.rows[rows]], pa.list_(record))
    if isinstance(column, Ragged):
        values = joined(column.rows[rows])
        shapes = np.array([row.shape for row in column.rows[rows]])
    else:
        part = column[rows]
        values, shapes = part.ravel(), np.tile(np.array(part.shape[1:], int), (len(part), 1))
    if values.dtype.kind == "c":
        raise InputError("Parquet has no complex numbers: write a .npz file instead")
    if values.size > np.iinfo(np.int32).max:
        raise InputError(
            f"a row of {values.size:,} numbers is too long for Parquet: write a .npz file instead"
        )
    nested = pa.array(storable(values))
    for axis in reversed(range(shapes.shape[1])):
        sizes = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        nested = pa.ListArray.from_arrays(pa.array(np.r_[0, sizes.cumsum()], pa.int32()), nested)
    return nested
