"""Presents the rows in a journal as tables for the output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from plait.ir import Array
from plait.tasks.batch_job.journal import Journal
from plait.tasks.batch_job.table import Column, Ragged, Table
from plait.tasks.rows import Result, Row


@dataclass(frozen=True)
class JournalTables:
    """A table for each part, read anew at each iteration. At least one row must be good."""

    journal: Journal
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
