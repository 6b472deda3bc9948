"""Consecutive rows of the result of `plait run`, before they take the form of a file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from plait.ir import Array
from plait.tasks.rows import Result, Row


@dataclass(frozen=True)
class Ragged:
    """Rows of one type and rank, whose sizes may differ. There is at least one."""

    rows: list[Array]


Column = Array | Ragged | list[str | None]


@dataclass(frozen=True)
class Table:
    """`rows` is None if the outputs share no first axis, and then nothing identifies a row.

    Rows that have `failed` hold stand-ins for their outputs, for formats that have no null.
    """

    rows: int | None
    identifiers: dict[str, Column]
    outputs: dict[str, Column]
    failed: Array | None = None

    def columns(self) -> dict[str, Column]:
        """Outputs keep their names. An identifying column gives way by taking an underscore."""
        columns: dict[str, Column] = {}
        for name, column in self.identifiers.items():
            while name in self.outputs:
                name = f"_{name}"
            columns[name] = column
        return columns | self.outputs


@dataclass(frozen=True)
class JournalTables:
    """A table for each saved part, read anew at each iteration. At least one row must be good."""

    journal: Iterable[list[Result]]
    has_paths: bool
    has_pairs: bool
    has_tokens: bool
    has_errors: bool

    def __iter__(self) -> Iterator[Table]:
        good = next(outputs for part in self.journal for row, outputs in part if not row.error)
        stand_ins = {name: _stand_in(output) for name, output in good.items()}
        return (self._table(part, stand_ins) for part in self.journal)

    def _table(self, results: Sequence[Result], stand_ins: dict[str, Array]) -> Table:
        rows = [row for row, _ in results]
        outputs: dict[str, Column] = {
            name: Ragged([found.get(name, stand_in) for _, found in results])
            for name, stand_in in stand_ins.items()
        }
        failed = np.array([row.error is not None for row in rows])
        return Table(len(rows), self._identifiers(rows), outputs, failed)

    def _identifiers(self, rows: Sequence[Row]) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        if self.has_paths:
            columns["path"] = [row.shown_path for row in rows]
        if unit := rows[0].unit:
            columns[unit] = np.array([row.number for row in rows])
            columns["text"] = [row.text for row in rows]
        if self.has_pairs:
            columns["text_pair"] = [row.text_pair for row in rows]
        if self.has_tokens:
            columns["tokens"] = np.array([0 if row.error else row.tokens for row in rows])
        if self.has_errors:
            columns["error"] = [row.error for row in rows]
        return columns


def _stand_in(output: Array) -> Array:
    filler = np.zeros((), output.dtype)
    if output.dtype.kind == "f":
        filler[...] = np.nan
    return np.broadcast_to(filler, output.shape)


class Spool:
    """Keeps tables of arrays in a file, for a writer that goes through them more than once."""

    def __init__(self, tables: Iterable[Table], file: BinaryIO) -> None:
        self._file = file
        self._outlines: list[tuple[int | None, list[str], list[str]]] = []
        for table in tables:
            for column in *table.identifiers.values(), *table.outputs.values():
                assert isinstance(column, np.ndarray)
                np.save(file, storable(column), allow_pickle=False)
            self._outlines.append((table.rows, list(table.identifiers), list(table.outputs)))

    def __iter__(self) -> Iterator[Table]:
        self._file.seek(0)
        for rows, *groups in self._outlines:
            identifiers, outputs = ({n: np.load(self._file) for n in names} for names in groups)
            yield Table(rows, identifiers, outputs)


def storable(array: Array) -> Array:
    """No format has objects, or types such as bfloat16, which float32 holds exactly."""
    if array.dtype.kind == "O":
        return array.astype(str)
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)


def joined(rows: Sequence[Array]) -> Array:
    """All their elements along one axis. A lone row may be large, and is not copied."""
    return rows[0].ravel() if len(rows) == 1 else np.concatenate([row.ravel() for row in rows])
