"""Reads rows of text from lines, CSV, JSON Lines and Parquet. A bad row carries its error."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from plait.cli.inference.inputs import Inputs, Kind
from plait.cli.inference.rows import Row
from plait.errors import InputError

_NAME_ENCODING = "name its encoding, such as --encoding cp1252 or --encoding utf-16"
_NAME_DELIMITER = "if its delimiter is another, name it, as in --delimiter ';'"
# Bytes that did not decode, and NUL: UTF-16 without a byte-order mark is often valid UTF-8.
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
# The csv module's own limit is less than a long article.
_LONGEST_CELL = 1 << 26


class _NoColumn(InputError):
    """Its message goes on from the name of a file or a row."""


@dataclass(frozen=True)
class Reader:
    column: str | None
    encoding: str
    delimiter: str | None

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
            if line.strip():
                row = Row(path, "line", number)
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
            return self._with_cell(row, record[self._chosen(record)])
        except _NoColumn as error:
            if self.column is None:
                raise InputError(f"{row.place} {error}") from None
            return row.failed(str(error))

    def _csv_rows(self, path: str) -> Iterator[Row]:
        delimiter = self.delimiter or ("\t" if path.lower().endswith(".tsv") else ",")
        records = self._records(path, delimiter)
        if (first := next(records, None)) is None:
            return
        row, header = first
        try:
            position = header.index(self._chosen(header))
        except _NoColumn as error:
            cause = (self._undecoded(row, "".join(header)) or row).error
            advice = f"The header must be the first row, and {_NAME_DELIMITER}"
            raise InputError(cause or f"{row.place} {error}. {advice}") from None
        for row, cells in records:
            if row.error:
                yield row
            elif len(cells) != len(header):
                yield row.failed(
                    f"has {len(cells)} cells, but the header has {len(header)}: "
                    f"quote text that holds {delimiter!r}, or {_NAME_DELIMITER}"
                )
            else:
                yield self._undecoded(row, cells[position]) or self._with_cell(row, cells[position])

    def _records(self, path: str, delimiter: str) -> Iterator[tuple[Row, list[str]]]:
        """Those that are not blank, each numbered by the line on which it starts."""
        csv.field_size_limit(_LONGEST_CELL)
        reader = csv.reader(self._lines(path), delimiter=delimiter, strict=True)
        while True:
            row = Row(path, "line", reader.line_num + 1)
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                row = row.failed(
                    f"is not valid CSV ({error}): mend its quotes, or {_NAME_DELIMITER}"
                )
                # Skipping it would lose the rows that an open quote has swallowed.
                if reader.line_num > row.number:
                    raise InputError(row.error) from None
                yield row, []
            else:
                if any(cell.strip() for cell in cells):
                    yield row, cells

    def _parquet_rows(self, path: str) -> Iterator[Row]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from plait.data import from_parquet

        try:
            name = self._chosen(pq.read_schema(path).names)
            for number, record in enumerate(from_parquet(path, [name])):
                yield self._with_cell(Row(path, "row", number), record[name])
        except _NoColumn as error:
            raise InputError(f"{path!r} {error}") from None
        except (OSError, UnicodeError, pa.ArrowException) as error:
            raise InputError(f"cannot read {path!r} as Parquet: {error}") from None

    def _lines(self, path: str) -> Iterator[str]:
        try:
            # Escaped, so that a bad byte spoils only its own row.
            with open(path, encoding=self.encoding, errors="surrogateescape") as file:
                yield file.readline().removeprefix("\ufeff")
                yield from file
        except OSError as error:
            raise InputError(f"cannot read {path!r}: {error.strerror}") from None
        except LookupError:
            raise InputError(f"--encoding {self.encoding!r} is not a known text encoding") from None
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

    def _chosen(self, columns: Iterable[str]) -> str:
        """The name that is spelt as asked, or else the one that differs only in case or spaces."""
        names = list(columns)
        if self.column is None:
            raise _NoColumn(f"has the columns {names}: choose one with --column")
        wanted = self.column.strip().casefold()
        found = [name for name in names if name == self.column]
        found = found or [name for name in names if name.strip().casefold() == wanted]
        if len(found) != 1:
            problem = "more than one column" if found else "no column"
            raise _NoColumn(f"has {problem} {self.column!r} among {names}")
        return found[0]

    def _with_cell(self, row: Row, cell: object) -> Row:
        if cell is not None and not isinstance(cell, str):
            return row.failed(f"has {cell!s:.40} in column {self.column!r}, which is not text")
        if not cell or cell.isspace():
            return row.failed(f"has no text in column {self.column!r}")
        if _SURROGATE.search(cell):
            return row.failed(f"has half of a surrogate pair in column {self.column!r}")
        return replace(row, text=cell)


def parse_delimiter(flag: str | None) -> str | None:
    delimiter = "\t" if flag in ("tab", r"\t") else flag
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"--delimiter takes one character, or 'tab'; found {flag!r}")
    return delimiter
