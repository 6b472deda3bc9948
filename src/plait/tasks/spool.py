"""Keeps tables of arrays in a file, for a writer that goes through them more than once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from plait.tasks.table import Table, storable


class Spool:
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
