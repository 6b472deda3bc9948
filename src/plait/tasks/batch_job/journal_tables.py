"""Puts the saved results together with the kept columns, as the tables of the output."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from plait.ir import Array
from plait.tasks.batch_job.cells import Cells
from plait.tasks.batch_job.kept import KeptColumns
from plait.tasks.batch_job.table import Column, Ragged, Table
from plait.tasks.rows import Result, Row

_TEXTS = "text", "text_pair"


@dataclass(frozen=True, kw_only=True)
class JournalTables:
    """Read anew at each iteration. `example` holds a good row's outputs, for their types."""

    journal: Iterable[list[Result]]
    kept: KeptColumns
    example: dict[str, Array]
    by_token: Collection[str]  # The outputs that have lost their padding.
    texts: Collection[str]  # The outputs whose bytes are UTF-8.
    has_paths: bool
    has_pairs: bool
    has_errors: bool

    def __iter__(self) -> Iterator[Table]:
        stand_ins = {name: _stand_in(output) for name, output in self.example.items()}
        return (self._table(results, kept, stand_ins) for results, kept in self._pieces())

    def _pieces(self) -> Iterator[tuple[Sequence[Result], dict[str, Cells]]]:
        """Each lies within one saved part and one chunk of kept cells, which bound its size."""
        if not self.kept.wanted:
            yield from ((part, {}) for part in self.journal)
            return
        parts = iter(self.journal)
        part: list[Result] = []
        for rows, chunk in self.kept.chunks():
            start = 0
            while start < rows:
                part = part or next(parts)
                end = min(rows, start + len(part))
                cells = {name: replace(c, values=c.values[start:end]) for name, c in chunk.items()}
                yield part[: end - start], cells
                part, start = part[end - start :], end
        assert not part and next(parts, None) is None

    def _table(
        self, results: Sequence[Result], kept: dict[str, Cells], stand_ins: dict[str, Array]
    ) -> Table:
        rows = [row for row, _ in results]
        outputs: dict[str, Column] = {
            name: Ragged([found.get(name, stand_in) for _, found in results])
            for name, stand_in in stand_ins.items()
        }
        for name in self.texts:
            outputs[name] = [
                found[name].tobytes().decode() if found else None for _, found in results
            ]
        failed = np.array([row.error is not None for row in rows])
        varying = {*self.by_token, *(name for name, x in stand_ins.items() if x.dtype.names)}
        identifiers = self._identifiers(rows)
        # A text that is kept under the name that it has anyway is written once.
        repeated = [name for i, name in self.kept.text_names.items() if _TEXTS[i] == name]
        kept = {name: cells for name, cells in kept.items() if name not in repeated}
        return Table(len(rows), identifiers, outputs, failed, varying, kept)

    def _identifiers(self, rows: Sequence[Row]) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        if self.has_paths:
            columns["path"] = [row.shown_path for row in rows]
        if unit := rows[0].unit:
            columns[unit] = np.array([row.number for row in rows])
            columns["text"] = [row.text for row in rows]
        if self.has_pairs:
            columns["text_pair"] = [row.text_pair for row in rows]
        if self.by_token:
            columns["tokens"] = np.array([0 if row.error else row.tokens for row in rows])
        if self.has_errors:
            columns["error"] = [row.error for row in rows]
        return columns


def _stand_in(output: Array) -> Array:
    if output.dtype.names:
        return output[:0]
    filler = np.zeros((), output.dtype)
    if output.dtype.kind == "f":
        filler[...] = np.nan
    return np.broadcast_to(filler, output.shape)
