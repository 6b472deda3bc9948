"""The stages that have no input."""

from __future__ import annotations

import codecs
import glob
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from plait.data.settings import Cardinality
from plait.data.stage import Item, Stage, StageContext
from plait.data.stages.function import Function, outline
from plait.support.errors import InputError
from plait.support.interrupts import reraise_interrupt

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# How many items tell a checkpoint that it has the same source.
_SAMPLES = 256
# Asking a text file for its position is slow, so a state counts lines from one that was asked.
_LINES_PER_MARK = 256
_ROWS_PER_READ = 256


class Unreplayable(Exception):
    """Why there can be no checkpoint. It stands in for a state."""


class Items(Stage):
    label = "from_items"

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    @property
    def cardinality(self) -> Cardinality:
        return len(self._items)

    def identity(self) -> str:
        return self._identity

    def accepts(self, identity: str, seed: int) -> bool:
        """A checkpoint of version 1 may know mappings other than dicts by their types alone."""
        return identity == self._identity or identity == self._described(dict)

    def items(self, scope: StageContext, state: int | None) -> Iterator[Item]:
        for index in range(state or 0, len(self._items)):
            yield self._items[index], index + 1

    @cached_property
    def _identity(self) -> str:
        return self._described(Mapping)

    def _described(self, opened: type) -> str:
        # Other sequences may compute their items, slowly or at random.
        is_plain = isinstance(self._items, tuple | range | np.ndarray)
        sample = self._items[:: len(self._items) // _SAMPLES + 1] if is_plain else ()
        marks = ascii([self._mark(item, opened) for item in sample])
        return f"{self.label}({len(self._items)} items, {xxhash.xxh3_64_hexdigest(marks.encode())})"

    def _mark(self, item: Any, opened: type) -> object:
        return outline(item, opened)


class Files(Items):
    label = "from_files"

    def _mark(self, item: str, opened: type) -> object:
        """Not its folder, so that a data set may move."""
        return os.path.basename(item), os.path.isfile(item) and os.path.getsize(item)


def matching_files(patterns: Paths) -> list[str]:
    """Each pattern's in sorted order. Hidden files are left out, unless they are named."""
    found = []
    if isinstance(patterns, set | frozenset):  # Its own order differs from process to process.
        patterns = sorted(map(os.fspath, patterns))
    for given in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        pattern = os.path.expanduser(given)
        if os.path.isdir(pattern):
            matches = list(_below(pattern))
        else:
            matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        if not (files := sorted(path for path in matches if not os.path.isdir(path))):
            raise InputError(f"no file matches {pattern!r}")
        found += files
    return found


def _below(folder: str) -> Iterator[str]:
    """Not by a glob, which would pass over a folder that cannot be read."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename!r}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = (
            name for name in folders if not (name.startswith(".") or _is_loop(parent, name))
        )
        yield from (os.path.join(parent, name) for name in files if not name.startswith("."))


def _is_loop(parent: str, name: str) -> bool:
    """Whether it links to a folder above itself, whose files would come again and again."""
    path = Path(os.path.abspath(parent), name)
    may_be_link = os.name == "nt" or path.is_symlink()  # A junction does not count as one.
    return may_be_link and path.resolve() in map(Path.resolve, path.parents)


class _Files(Stage):
    def __init__(self, patterns: Paths) -> None:
        self._paths = [Path(path).absolute() for path in matching_files(patterns)]

    def identity(self) -> str:
        """Not their folders, so that a data set may move."""
        facts = []
        for path in self._paths:
            if not path.is_file():
                raise Unreplayable(f"{str(path)!r} is not a file that can be read again")
            with path.open("rb") as file:
                facts.append((path.name, path.stat().st_size, file.read(4096)))
        digest = xxhash.xxh3_64_hexdigest(ascii(facts).encode())
        return f"{self.label}({len(facts)} files, {digest})"


class Lines(_Files):
    label = "from_lines"

    def __init__(self, patterns: Paths, encoding: str) -> None:
        super().__init__(patterns)
        try:
            name = codecs.lookup(encoding).name
        except LookupError:
            raise InputError(f"{encoding!r} is not a known text encoding") from None
        self._encoding = "utf-8-sig" if name == "utf-8" else name

    def identity(self) -> str:
        return f"{super().identity()} in {self._encoding}"

    def items(self, scope: StageContext, state: Any) -> Iterator[Item]:
        first, mark, past = state or (0, "", 0)
        for number, path in islice(enumerate(self._paths), first, None):
            try:
                with path.open(encoding=self._encoding) as file:
                    if mark:
                        file.seek(int(mark))
                    for _ in range(past):
                        file.readline()
                    while line := file.readline():
                        past += 1
                        if past >= _LINES_PER_MARK and file.seekable():
                            # As text, since it is too long a number for most readers of JSON.
                            mark, past = str(file.tell()), 0
                        yield line.removesuffix("\n"), (number, mark, past)
            except UnicodeError as error:
                raise InputError(f"{str(path)!r} is not in the encoding given: {error}") from None
            mark, past = "", 0


class Parquet(_Files):
    label = "from_parquet"

    def __init__(self, patterns: Paths, columns: Sequence[str] | None) -> None:
        if columns is not None and not columns:
            raise InputError("columns is empty: name at least one, or leave it out for all")
        super().__init__(patterns)
        self._columns, self._rows = columns, 0
        for path in self._paths:
            with _parquet(path) as file:
                self._rows += file.metadata.num_rows
                names = file.schema_arrow.names
            if missing := [name for name in columns or () if name not in names]:
                raise InputError(f"{str(path)!r} has no column {missing[0]!r}; it has {names}")

    @property
    def cardinality(self) -> Cardinality:
        return self._rows

    def identity(self) -> str:
        return f"{super().identity()} of {self._columns or 'all columns'}"

    def items(self, scope: StageContext, state: Any) -> Iterator[Item]:
        first, first_group, past = state or (0, 0, 0)
        for number, path in islice(enumerate(self._paths), first, None):
            with _parquet(path) as file:
                for group in range(first_group, file.num_row_groups):
                    done = 0
                    for batch in file.iter_batches(_ROWS_PER_READ, [group], self._columns, False):
                        skipped = min(max(past - done, 0), len(batch))
                        for row, element in enumerate(_rows(batch[skipped:]), done + skipped + 1):
                            yield element, (number, group, row)
                        done += len(batch)
                    past = 0
            first_group = 0


def _parquet(path: Path) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    except (OSError, pa.ArrowException) as error:
        reraise_interrupt(error)
        raise InputError(f"cannot read {str(path)!r} as Parquet: {error}") from None


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    columns = [_values(column) for column in batch.columns]
    return (dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True))


def _values(column: Any) -> Sequence[Any]:
    """Numbers keep their types, and lists of them are arrays. A null is None."""
    import pyarrow as pa

    values: list[Any] = column.to_pylist()
    inner = column.type
    while hasattr(inner, "value_field"):
        inner = inner.value_type
    if not (
        pa.types.is_integer(inner) or pa.types.is_floating(inner) or pa.types.is_boolean(inner)
    ):
        return values
    dtype = pa.array([], inner).to_numpy(zero_copy_only=False).dtype

    def typed(value: Any) -> Any:
        try:
            return value if _has_null(value) else np.array(value, dtype)[()]
        except ValueError:
            return value  # It is ragged.

    return list(map(typed, values))


def _has_null(value: Any) -> bool:
    """At any depth. NumPy would make NaN or False of it."""
    if not isinstance(value, list):
        return value is None
    is_nested = bool(value) and isinstance(value[0], list)
    return any(map(_has_null, value)) if is_nested else None in value


class Generated(Stage):
    def __init__(self, function: Callable[[], Iterable[Any]]) -> None:
        self._function = Function(function)
        self.label = f"from_generator({self._function.name})"

    def identity(self) -> str:
        raise self._refusal()

    def items(self, scope: StageContext, state: Any) -> Iterator[Item]:
        refusal, elements = self._refusal(), self._function.call()
        if scope.is_sharded and isinstance(elements, set | frozenset):
            raise InputError("shard needs the same order in every process: sort the set")
        for element in elements:
            yield element, refusal

    def _refusal(self) -> Unreplayable:
        return Unreplayable(
            f"{self.label} cannot go on from the middle without running from its start"
        )
