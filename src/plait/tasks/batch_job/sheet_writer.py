"""Writes tables as CSV or TSV that a spreadsheet opens without changing or running any text."""

from __future__ import annotations

import codecs
import json
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO

import numpy as np

from plait.ir import Array
from plait.support.errors import InputError
from plait.tasks.batch_job.cells import Cells
from plait.tasks.batch_job.table import Column, Ragged, Table, storable
from plait.tasks.batch_job.text_guard import guarded
from plait.tasks.batch_job.writers import KEEP_RESULTS, as_json_value, row_count
from plait.tasks.reporting import counted, logger

# Excel's limits. What a cell has too much would spill into the next row, outside its quotes.
CELL_CHARACTERS, COLUMNS, ROWS = 32_767, 16_384, 1_048_576


def write_sheet(delimiter: str, tables: Iterable[Table], file: BinaryIO) -> None:
    remaining = iter(tables)
    first = next(remaining)
    row_count(first)
    widths, speller, rows = _widths(first), _Speller(), 1

    def write(cells: Iterable[str]) -> None:
        file.write(f"{delimiter.join(cells)}\r\n".encode())

    # Without the mark, Excel takes the file to be in the system's code page.
    file.write(codecs.BOM_UTF8)
    write(map(speller.text, _header(widths)))
    for table in chain([first], remaining):
        columns = [
            _cells(table, name, column, widths[name], speller)
            for name, column in table.columns().items()
        ]
        for parts in zip(*columns, strict=True):
            write(chain.from_iterable(parts))
        rows += row_count(table)
    speller.report()
    if rows > ROWS:
        logger.info(f"A spreadsheet will show only the first {ROWS:,} of the {rows:,} rows.")


class _Speller:
    """Spells cells, and counts those that it had to change."""

    def __init__(self) -> None:
        self._guarded = self._cut = 0

    def text(self, text: str) -> str:
        safe = guarded(text)
        self._guarded += len(safe) > len(text)
        if _is_too_long(safe):
            self._cut += 1
            units = safe[:CELL_CHARACTERS].encode("utf-16-le")[: 2 * (CELL_CHARACTERS - 1)]
            safe = units.decode("utf-16-le", "ignore") + "…"
        return '"' + safe.replace('"', '""') + '"' if safe else ""

    def value(self, value: Any) -> str:
        match value:
            case None:
                return ""
            case bool():
                return str(value).upper()
            case float():
                return repr(value) if math.isfinite(value) else ""
            case int() if guarded(str(value)) == str(value):
                return str(value)
            case str() | int():
                return self.text(str(value))
        return self.text(json.dumps(value, ensure_ascii=False))

    def elements(self, array: Array) -> list[str]:
        if array.dtype.kind == "f":
            # NumPy gives the fewest digits that identify a float32.
            return list(np.where(np.isfinite(array), array.astype(str), "").ravel().tolist())
        return list(map(self.value, as_json_value(array.ravel())))

    def report(self) -> None:
        if self._guarded:
            total = counted(self._guarded, "cell")
            logger.info(f"Put an apostrophe before {total}, for a spreadsheet to keep as text.")
        if self._cut:
            logger.info(
                f"Shortened {counted(self._cut, 'cell')} to the {CELL_CHARACTERS:,} characters "
                "that a spreadsheet holds. A .parquet or .jsonl file would have the whole text."
            )


def _widths(table: Table) -> dict[str, int | None]:
    """How many cells each column's vector is spread over, or None for a column of one cell."""
    widths: dict[str, int | None] = dict.fromkeys(table.columns())
    for name, column in table.outputs.items():
        if not isinstance(column, np.ndarray | Ragged):
            continue
        shape = column.rows[0].shape if isinstance(column, Ragged) else column.shape[1:]
        if len(shape) == 1 and shape[0] and name not in table.varying:
            widths[name] = shape[0]
    if (total := sum(width or 1 for width in widths.values())) > COLUMNS:
        raise InputError(
            f"the output would have {total:,} columns, and a spreadsheet holds {COLUMNS:,}: "
            f"{KEEP_RESULTS}"
        )
    return widths


def _header(widths: dict[str, int | None]) -> Iterator[str]:
    for name, width in widths.items():
        if width in (None, 1):
            yield name
            continue
        assert width
        while any(f"{name}_{number}" in widths for number in range(1, width + 1)):
            name += "_"
        yield from (f"{name}_{number}" for number in range(1, width + 1))


def _cells(
    table: Table, name: str, column: Column, width: int | None, speller: _Speller
) -> Iterator[list[str]]:
    """Those of each row."""
    if isinstance(column, list | Cells):
        values = column if isinstance(column, list) else column.plain()
        if name in table.outputs and any(_is_too_long(guarded(x or "")) for x in values):
            raise _overflow(name)
        yield from ([speller.value(value)] for value in values)
        return
    for index, row in enumerate(column.rows if isinstance(column, Ragged) else column):
        array = storable(np.asarray(row))
        if table.failed is not None and table.failed[index] and name in table.outputs:
            yield [""] * (width or 1)
        elif width and array.shape != (width,):
            raise InputError(f"the rows of output {name!r} differ in length: {KEEP_RESULTS}")
        else:
            is_spread = width or not array.ndim
            yield speller.elements(array) if is_spread else [speller.text(_as_json(name, array))]


def _as_json(name: str, array: Array) -> str:
    """A result is never shortened."""
    if array.size <= CELL_CHARACTERS:
        text = json.dumps(as_json_value(array), ensure_ascii=False)
        if not _is_too_long(text):
            return text
    raise _overflow(name)


def _overflow(name: str) -> InputError:
    return InputError(
        f"a row of {name!r} takes more than the {CELL_CHARACTERS:,} characters that a "
        f"spreadsheet's cell holds: {KEEP_RESULTS}"
    )


def _is_too_long(text: str) -> bool:
    """Excel counts UTF-16's units, of which an emoji has two."""
    return len(text[: CELL_CHARACTERS + 1].encode("utf-16-le")) > 2 * CELL_CHARACTERS
