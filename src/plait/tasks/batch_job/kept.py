"""Holds the columns of `--keep` on disk, from the reading of a row until the output is written.

They bypass the model and the journal. A resumed run reads all its input again, and so them too.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from plait.support.errors import InputError
from plait.tasks.batch_job.cells import NULL, Cells, arrow_type, widened
from plait.tasks.batch_job.destination import writing
from plait.tasks.batch_job.header import matches, position

# The most that waits in memory, unless one row needs more.
CHUNK_BYTES, CHUNK_ROWS = 1 << 20, 2048
_CELL_BYTES = 64


class KeptColumns:
    """Takes the cells of every row, in the rows' order: as JSON's values, or else as Arrow's."""

    def __init__(self, wanted: Sequence[str], file: BinaryIO, output: Path) -> None:
        self.wanted, self._file, self._output = wanted, file, output
        self._spellings: dict[str, str] = {}
        self._kinds: dict[str, Any] = {}
        self._filled: Counter[str] = Counter()
        self._waiting: list[Any] = []
        self._waiting_bytes = self._waiting_rows = self._rows = self._chunks = 0
        self._is_arrow = False
        # The name under which each text is kept, if it is.
        self.text_names: dict[int, str] = {}

    def untyped(self) -> list[str]:
        """The columns whose values have no one type in Parquet."""
        if self._is_arrow:
            return []
        return [name for name, kind in self._kinds.items() if arrow_type(kind) is None]

    def choose(
        self, names: Sequence[str], texts: Sequence[int | None], are_optional: bool = False
    ) -> dict[str, int]:
        """The position among `names` of each column to keep. `texts` are those of `--column`."""
        chosen: dict[str, int] = {}
        for column in self.wanted:
            if means_all(column, names):
                chosen = _all_of(names)
                break
            if not are_optional or matches(column, names):
                index = position(column, names)
                # Files may differ in letter case. The first one's spelling stands for all.
                chosen[self._spellings.setdefault(column, names[index])] = index
        self.text_names |= {texts.index(i): name for name, i in chosen.items() if i in texts}
        return chosen

    def add(self, cells: Mapping[str, Any], size: int = 0) -> None:
        """`size` is about that of the cells, in bytes."""
        if not self.wanted:
            return
        for name, value in cells.items():
            self._kinds[name] = widened(self._kinds.get(name, NULL), value)
            self._filled[name] += value is not None
        self._hold(cells, 1, size + _CELL_BYTES * len(cells))

    def add_arrow(self, path: str, arrays: Mapping[str, Any], rows: int) -> None:
        import pyarrow as pa

        if not self.wanted:
            return
        self._is_arrow = True
        # Each slice of a dictionary's column would carry the whole dictionary.
        arrays = {
            name: array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
            for name, array in arrays.items()
        }
        for name, array in arrays.items():
            if (known := self._kinds.setdefault(name, array.type)) != array.type:
                schemas = [pa.schema({name: kind}) for kind in (known, array.type)]
                try:
                    shared = pa.unify_schemas(schemas, promote_options="permissive")
                except pa.ArrowException:
                    raise InputError(
                        f"cannot keep column {name!r}: it is {array.type} in {path!r}, "
                        f"but {known} in an earlier file"
                    ) from None
                self._kinds[name] = shared.types[0]
            self._filled[name] += len(array) - array.null_count
        batch = pa.table(arrays)
        if self._waiting and self._waiting[0].schema != batch.schema:
            self._flush()
        self._hold(batch, rows, batch.nbytes)

    def chunks(self) -> Iterator[tuple[int, dict[str, Cells]]]:
        """Consecutive rows and their number, once all have been added."""
        self._flush()
        self._file.seek(0)
        for _ in range(self._chunks):
            rows, chunk = pickle.load(self._file)  # Nobody else can write to the file.
            yield rows, {name: self._cells(name, chunk) for name in self._kinds}

    def _cells(self, name: str, chunk: Any) -> Cells:
        kind, has_nulls = self._kinds[name], self._filled[name] < self._rows
        if not self._is_arrow:
            return Cells([row.get(name) for row in chunk], kind, has_nulls)
        import pyarrow as pa

        is_there = name in chunk.column_names
        values = chunk[name].combine_chunks() if is_there else pa.nulls(len(chunk), kind)
        return Cells(values, kind, has_nulls)

    def _hold(self, item: Any, rows: int, size: int) -> None:
        self._waiting.append(item)
        self._rows += rows
        self._waiting_rows += rows
        self._waiting_bytes += size
        if self._waiting_bytes >= CHUNK_BYTES or self._waiting_rows >= CHUNK_ROWS:
            self._flush()

    def _flush(self) -> None:
        if not (chunk := self._waiting):
            return
        if self._is_arrow:
            import pyarrow as pa

            chunk = pa.concat_tables(chunk).combine_chunks()
        with writing(self._output):
            pickle.dump((self._waiting_rows, chunk), self._file, pickle.HIGHEST_PROTOCOL)
        self._waiting, self._waiting_rows, self._waiting_bytes = [], 0, 0
        self._chunks += 1


def means_all(column: str, names: Sequence[str]) -> bool:
    return column == "*" or (column == "all" and not matches(column, names))


def _all_of(names: Sequence[str]) -> dict[str, int]:
    """A column whose name is blank or repeated is told apart by its number."""
    chosen: dict[str, int] = {}
    for index, name in enumerate(names):
        if not name.strip() or name in chosen:
            name = f"{name.strip() or 'column'}_{index + 1}"
            while name in names or name in chosen:
                name += "_"
        chosen[name] = index
    return chosen
