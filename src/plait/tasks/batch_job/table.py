"""Consecutive rows of the result of `plait run`, before they take the form of a file."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from plait.ir import Array
from plait.tasks.batch_job.cells import Cells


@dataclass(frozen=True)
class Ragged:
    """Rows of one type and rank, whose sizes may differ. There is at least one."""

    rows: list[Array]


Column = Array | Ragged | Cells | list[str | None]


@dataclass(frozen=True)
class Table:
    """`rows` is None if the outputs share no first axis, and then nothing identifies a row.

    Rows that have `failed` hold stand-ins for their outputs, for formats that have no null.
    """

    rows: int | None
    identifiers: dict[str, Column]
    outputs: dict[str, Column]
    failed: Array | None = None
    varying: Collection[str] = ()  # The outputs whose rows may differ in length.
    kept: dict[str, Cells] = field(default_factory=dict)

    def columns(self) -> dict[str, Column]:
        names = self.kept_names()
        return {names[name]: cells for name, cells in self.kept.items()} | self._own_columns()

    def kept_names(self) -> dict[str, str]:
        """A kept column gives way to Plait's own, on whose names programs rely."""
        names: dict[str, str] = {}
        taken = self._own_columns()
        for name in self.kept:
            free = name
            while free in taken or (free != name and free in (*self.kept, *names.values())):
                free = f"input_{free}"
            names[name] = free
        return names

    def _own_columns(self) -> dict[str, Column]:
        """Outputs keep their names. An identifying column gives way by taking an underscore."""
        columns: dict[str, Column] = {}
        for name, column in self.identifiers.items():
            while name in self.outputs:
                name = f"_{name}"
            columns[name] = column
        return columns | self.outputs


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
