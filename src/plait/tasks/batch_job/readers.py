"""Reads rows of text from lines, CSV, Excel, JSON Lines and Parquet. A bad row has its error."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TextIO

from plait.support.errors import InputError
from plait.tasks.batch_job.csv_layout import find_layout, first_lines
from plait.tasks.batch_job.csv_records import NAME_DELIMITER, Quoting, records
from plait.tasks.batch_job.header import (
    NoColumn,
    check_titles,
    find_header,
    likely_header,
    matches,
    position,
    positions,
)
from plait.tasks.batch_job.input_files import Inputs, Kind
from plait.tasks.batch_job.kept import KeptColumns, means_all
from plait.tasks.batch_job.text_guard import is_plaits_header, unguarded
from plait.tasks.batch_job.workbook import open_workbook, shown
from plait.tasks.reporting import counted, logger
from plait.tasks.rows import LONGEST_TEXT, TOO_LONG, ChatRow, Row, has_surrogate

_NAME_ENCODING = "name its encoding, such as `encoding=cp1252` or `encoding=utf-16`"
# Bytes that did not decode, and NUL: UTF-16 without a byte-order mark is often valid UTF-8.
_UNDECODED = re.compile("[\0\udc80-\udcff]")
# Nothing tells how long the cells of a Parquet file are before they are read.
_PARQUET_ROWS = 8
# Of lists and objects. Readers of Parquet refuse much more.
_DEEPEST = 32


@dataclass(frozen=True)
class Reader:
    """Two `columns` make a pair of texts."""

    columns: tuple[str, ...]
    encoding: str
    delimiter: str | None
    quoting: Quoting | None
    sheet: str | None
    header_line: int | None

    def rows(self, inputs: Inputs, kept: KeptColumns) -> Iterator[Row]:
        """The first is read at once, since a download and a compilation take longer to fail."""
        read = {
            Kind.LINES: lambda path, _: self._text_rows(path),
            Kind.CSV: self._csv_rows,
            Kind.EXCEL: self._excel_rows,
            Kind.JSON_LINES: self._json_rows,
            Kind.PARQUET: self._parquet_rows,
        }[inputs.kind]
        rows = (row for path in inputs.paths for row in read(path, kept))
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

    def _json_rows(self, path: str, kept: KeptColumns) -> Iterator[Row]:
        self._check_keys(path, kept.wanted)
        for line in self._text_rows(path):
            row, cells = (line, {}) if line.error else self._json_row(line, kept)
            kept.add(cells, len(line.text))
            yield row

    def _json_row(self, line: Row, kept: KeptColumns) -> tuple[Row, dict[str, Any]]:
        row = replace(line, text="")
        if isinstance(record := _json_object(line.text), str):
            return row.failed(record), {}
        names, values = list(record), list(record.values())
        cells: dict[str, Any] = {}
        try:
            texts = [next(iter(matches(column, names)), None) for column in self.columns]
            cells = {n: values[i] for n, i in kept.choose(names, texts, are_optional=True).items()}
            row = self._with_cells(row, [values[i] for i in positions(self.columns, names)])
        except NoColumn as error:
            if not self.columns:
                raise InputError(f"{row.place} {error}") from None
            row = row.failed(str(error))
        if _depth(cells) > _DEEPEST:
            return replace(line, text="").failed("has a value that is nested too deep to keep"), {}
        # Only an escape can spell one.
        if "\\u" in line.text and has_surrogate(json.dumps(cells, ensure_ascii=False)):
            return replace(line, text="").failed("has half of a surrogate pair"), {}
        return row, cells

    def _check_keys(self, path: str, wanted: Sequence[str]) -> None:
        """An object may lack a key to keep, but if all do, that is better known before the run."""
        missing = [column for column in wanted if not means_all(column, ())]
        if not missing or not os.path.isfile(path):
            return
        first: list[str] = []
        for line in self._text_rows(path):
            if isinstance(record := _json_object(line.text), dict):
                first = first or list(record)
                if not (missing := [name for name in missing if not matches(name, list(record))]):
                    return
        try:
            if first:
                position(missing[0], first)
        except NoColumn as error:
            raise InputError(f"{path!r} {error}") from None

    def _csv_rows(self, path: str, kept: KeptColumns) -> Iterator[Row]:
        lines = self._lines(path)
        head = first_lines(lines, self.header_line)
        flags = self.delimiter, self.quoting, self.header_line
        if not (layout := find_layout(path, head, self.columns, *flags)):
            return
        delimiter, start, titles = layout
        found = records(path, chain(head[start - 1 :], lines), start, delimiter, self.quoting)
        row, header = next(found)
        is_guarded = is_plaits_header(header)
        header = list(map(unguarded, header)) if is_guarded else header
        try:
            texts = positions(self.columns, header)
            chosen = kept.choose(header, texts)
        except NoColumn as error:
            top = Row(path, "line", 1)
            cause = self._undecoded(top, head[0]) or self._undecoded(row, "".join(header)) or row
            advice = f"; {NAME_DELIMITER}" if len(header) == 1 else ""
            raise InputError(cause.error or f"{row.place} {error}{advice}") from None
        if misnamed := self._undecoded(row, "".join(chosen)):
            raise InputError(misnamed.error)
        _note_titles(row, titles)
        for row, cells in found:
            if not row.error and len(cells) != len(header):
                row = row.failed(
                    f"has {len(cells)} cells, but the header has {len(header)}: "
                    f"quote text that holds {delimiter!r}, or {NAME_DELIMITER}"
                )
            if row.error:
                kept.add({})
                yield row
                continue
            cells = list(map(unguarded, cells)) if is_guarded else cells
            used = [cells[index] for index in (*texts, *chosen.values())]
            spoilt = self._undecoded(row, "".join(used))
            sound = [None if _UNDECODED.search(c) else c for c in cells] if spoilt else cells
            _keep(kept, chosen, header, sound)
            yield spoilt or self._with_cells(row, used[: len(texts)])

    def _excel_rows(self, path: str, kept: KeptColumns) -> Iterator[Row]:
        with open_workbook(path) as book:
            if not (head := book.choose_sheet(self.sheet, self.columns, self.header_line)):
                return
            header = find_header(head, self.columns) or likely_header(head)
            top = Row(path, "line", header.line)
            # A row ends at its last cell, so the header may be shorter than the rows below it.
            names = [*header.cells]
            try:
                texts = positions(self.columns, names)
                chosen = kept.choose(names, texts)
            except NoColumn as error:
                raise InputError(f"{top.place} {error}") from None
            check_titles(path, head, header)
            _note_titles(top, head.index(header))
            for number, found in book.rows(header.line):
                if len(found) > len(names):
                    names += [""] * (len(found) - len(names))
                    chosen = kept.choose(names, texts)
                row = Row(path, "line", number)
                cells: list[Any] = [*map(shown, found), *[""] * (len(names) - len(found))]
                for index in sorted({*texts, *chosen.values()} & {*range(len(found))}):
                    cell = found[index]
                    if book.lacks_value(cell):
                        cells[index] = None
                        row = row.failed(
                            f"has a formula without a saved value in cell {cell.coordinate}: "
                            "open the file in a spreadsheet and save it"
                        )
                    elif cell.data_type == "e" and index in texts:
                        row = row.failed(f"has the error {cell.value} in cell {cell.coordinate}")
                if row.error or any(map(str.strip, cells)):
                    _keep(kept, chosen, names, cells)
                    yield row if row.error else self._with_cells(row, [cells[i] for i in texts])

    def _parquet_rows(self, path: str, kept: KeptColumns) -> Iterator[Row]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                names = file.schema_arrow.names
                texts = positions(self.columns, names)
                chosen = kept.choose(names, texts)
                read = [*{names[index] for index in (*texts, *chosen.values())}]
                positions(read, names)  # Columns are read by name, so none may be repeated.
                batches = (
                    batch
                    for group in range(file.num_row_groups)
                    for batch in file.iter_batches(_PARQUET_ROWS, [group], read, False)
                )
                number = 0
                for batch in batches:
                    arrays = {name: batch[names[index]] for name, index in chosen.items()}
                    kept.add_arrow(path, arrays, len(batch))
                    for cells in zip(*(batch[names[i]].to_pylist() for i in texts), strict=True):
                        yield self._with_cells(Row(path, "row", number), cells)
                        number += 1
        except NoColumn as error:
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

    def _with_cells(self, row: Row, cells: Sequence[object]) -> Row:
        texts: list[str] = []
        for column, cell in zip(self.columns, cells, strict=True):
            if len(cells) == 1 and (spelt := _spelt_messages(cell)):
                row, cell = ChatRow(**vars(row)), spelt
            if cell is not None and not isinstance(cell, str):
                return row.failed(f"has {cell!s:.40} in column {column!r}, which is not text")
            cell = cell or ""
            if len(cell) > LONGEST_TEXT:
                return row.failed(TOO_LONG)
            if has_surrogate(cell):
                return row.failed(f"has half of a surrogate pair in column {column!r}")
            texts.append(cell)
        row = replace(row, text=texts[0], text_pair="".join(texts[1:]))
        for column, text in zip(self.columns, texts, strict=True):
            if not text or text.isspace():
                return replace(row.failed(f"has no text in column {column!r}"), is_empty=True)
        return row


def _json_object(line: str) -> dict[str, Any] | str:
    """Or what is wrong with it."""
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        return f"is not one JSON object: {getattr(error, 'msg', error)}"
    return record if isinstance(record, dict) else "is not one JSON object"


def _spelt_messages(cell: object) -> str | None:
    """The JSON of a list of chat messages, or None for any other cell."""
    if not isinstance(cell, list) or not cell or _depth(cell) > _DEEPEST:
        return None
    if not all(isinstance(each, dict) and "role" in each for each in cell):
        return None
    return json.dumps(cell, ensure_ascii=False, default=str)


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [each for each in level if isinstance(each, list | dict)]:
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth


def _keep(
    kept: KeptColumns, chosen: Mapping[str, int], header: Sequence[str], cells: Sequence[str | None]
) -> None:
    """Spreadsheets pad rows with columns that have neither a name nor content."""
    found = {name: cells[i] for name, i in chosen.items() if cells[i] or header[i].strip()}
    kept.add(found, sum(len(cell or "") for cell in found.values()))


def _note_titles(header: Row, titles: int) -> None:
    if titles:
        logger.info(f"Left out {counted(titles, 'row')} above the header in {header.place}.")


def _bounded_lines(file: TextIO) -> Iterator[str]:
    """Of a line that is too long, only enough to tell that it is."""
    while line := file.readline(LONGEST_TEXT + 2):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(1 << 20)
        yield line
