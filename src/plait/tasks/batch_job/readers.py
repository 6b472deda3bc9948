"""Reads rows of text from lines, CSV, JSON Lines and Parquet. A bad row carries its error."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TextIO

from plait.support.errors import InputError
from plait.tasks.batch_job.csv_records import NAME_DELIMITER, Quoting, records
from plait.tasks.batch_job.input_files import Inputs, Kind
from plait.tasks.rows import LONGEST_TEXT, TOO_LONG, Row, has_surrogate

_NAME_ENCODING = "name its encoding, such as `encoding=cp1252` or `encoding=utf-16`"
# Bytes that did not decode, and NUL: UTF-16 without a byte-order mark is often valid UTF-8.
_UNDECODED = re.compile("[\0\udc80-\udcff]")
# Nothing tells how long the cells of a Parquet file are before they are read.
_PARQUET_ROWS = 8


class _NoColumn(InputError):
    """Its message goes on from the name of a file or a row."""


@dataclass(frozen=True)
class Reader:
    """Two `columns` make a pair of texts."""

    columns: tuple[str, ...]
    encoding: str
    delimiter: str | None
    quoting: Quoting | None

    def rows(self, inputs: Inputs) -> Iterator[Row]:
        """The first is read at once, since a download and a compilation take longer to fail."""
        read = {
            Kind.LINES: self._text_rows,
            Kind.CSV: self._csv_rows,
            Kind.JSON_LINES: self._json_rows,
            Kind.PARQUET: self._parquet_rows,
        }[inputs.kind]
        rows = chain.from_iterable(map(read, inputs.paths))
        if (first := next(rows, None)) is None:
            raise InputError(f"{inputs.paths[0]!r} holds no text")
        return chain([first], rows)

    def _text_rows(self, path: str) -> Iterator[Row]:
        for number, line in enumerate(self._lines(path), 1):
            row = Row(path, "line", number)
            if len(line) > LONGEST_TEXT:
                yield row.failed(TOO_LONG)
            elif line.strip():
                yield self._undecoded(row, line) or replace(row, text=line.removesuffix("\n"))

    def _json_rows(self, path: str) -> Iterator[Row]:
        for line in self._text_rows(path):
            yield line if line.error else self._json_row(replace(line, text=""), line.text)

    def _json_row(self, row: Row, line: str) -> Row:
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            return row.failed(f"is not one JSON object: {getattr(error, 'msg', error)}")
        if not isinstance(record, dict):
            return row.failed("is not one JSON object")
        try:
            return self._with_cells(row, [record[name] for name in self._chosen(record)])
        except _NoColumn as error:
            if not self.columns:
                raise InputError(f"{row.place} {error}") from None
            return row.failed(str(error))

    def _csv_rows(self, path: str) -> Iterator[Row]:
        delimiter = self.delimiter or ("\t" if path.lower().endswith(".tsv") else ",")
        found = records(path, self._lines(path), delimiter, self.quoting)
        if (first := next(found, None)) is None:
            return
        row, header = first
        try:
            positions = list(map(header.index, self._chosen(header)))
        except _NoColumn as error:
            cause = (self._undecoded(row, "".join(header)) or row).error
            advice = f"The header must be the first row, and {NAME_DELIMITER}"
            raise InputError(cause or f"{row.place} {error}. {advice}") from None
        for row, cells in found:
            if row.error:
                yield row
            elif len(cells) != len(header):
                yield row.failed(
                    f"has {len(cells)} cells, but the header has {len(header)}: "
                    f"quote text that holds {delimiter!r}, or {NAME_DELIMITER}"
                )
            else:
                texts = [cells[position] for position in positions]
                yield self._undecoded(row, "".join(texts)) or self._with_cells(row, texts)

    def _parquet_rows(self, path: str) -> Iterator[Row]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                names = self._chosen(file.schema_arrow.names)
                batches = (
                    batch
                    for group in range(file.num_row_groups)
                    for batch in file.iter_batches(_PARQUET_ROWS, [group], [*{*names}], False)
                )
                found = chain.from_iterable(batch.to_pylist() for batch in batches)
                for number, record in enumerate(found):
                    yield self._with_cells(Row(path, "row", number), [record[n] for n in names])
        except _NoColumn as error:
            raise InputError(f"{path!r} {error}") from None
        except (OSError, UnicodeError, pa.ArrowException) as error:
            raise InputError(f"cannot read {path!r} as Parquet: {error}") from None

    def _lines(self, path: str) -> Iterator[str]:
        try:
            # Escaped, so that a bad byte spoils only its own row.
            with open(path, encoding=self.encoding, errors="surrogateescape") as file:
                lines = _bounded_lines(file)
                yield next(lines, "").removeprefix("\ufeff")
                yield from lines
        except OSError as error:
            raise InputError(f"cannot read {path!r}: {error.strerror}") from None
        except LookupError:
            raise InputError(
                f"`encoding=` {self.encoding!r} is not a known text encoding"
            ) from None
        except UnicodeError as error:
            raise InputError(
                f"{path!r} is not {self.encoding.upper()} ({error}): {_NAME_ENCODING}"
            ) from None

    def _undecoded(self, row: Row, text: str) -> Row | None:
        """The row as a failure, if the text shows that the encoding is another."""
        if not (found := _UNDECODED.search(text)):
            return None
        encoding, byte = self.encoding.upper(), ord(found[0]) & 0xFF
        if not byte:
            return row.failed(
                "has a NUL character: remove it, "
                f"or if the file is not {encoding}, {_NAME_ENCODING}"
            )
        where = f"byte 0x{byte:02x} on line {row.number}"
        return replace(row, error=f"{row.path!r} is not {encoding} ({where}): {_NAME_ENCODING}")

    def _chosen(self, columns: Iterable[str]) -> list[str]:
        names = list(columns)
        if not self.columns:
            raise _NoColumn(f"has the columns {_shown(names)}: choose one with `column=`")
        return [_matching(column, names) for column in self.columns]

    def _with_cells(self, row: Row, cells: Sequence[object]) -> Row:
        texts: list[str] = []
        for column, cell in zip(self.columns, cells, strict=True):
            if cell is not None and not isinstance(cell, str):
                return row.failed(f"has {cell!s:.40} in column {column!r}, which is not text")
            if not cell or cell.isspace():
                return row.failed(f"has no text in column {column!r}")
            if len(cell) > LONGEST_TEXT:
                return row.failed(TOO_LONG)
            if has_surrogate(cell):
                return row.failed(f"has half of a surrogate pair in column {column!r}")
            texts.append(cell)
        return replace(row, text=texts[0], text_pair="".join(texts[1:]))


def _bounded_lines(file: TextIO) -> Iterator[str]:
    """Of a line that is too long, only enough to tell that it is."""
    while line := file.readline(LONGEST_TEXT + 2):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(1 << 20)
        yield line


def _matching(column: str, names: Sequence[str]) -> str:
    """The name that is spelt as asked, or else the one that differs only in case or spaces."""
    wanted = column.strip().casefold()
    found = [name for name in names if name == column]
    found = found or [name for name in names if name.strip().casefold() == wanted]
    if len(found) != 1:
        problem = "more than one column" if found else "no column"
        raise _NoColumn(f"has {problem} {column!r} among {_shown(names)}")
    return found[0]


def _shown(names: Sequence[str]) -> str:
    """A file without a header may start with a long text."""
    return str([name[:80] for name in names[:50]]) + " and more" * (len(names) > 50)
