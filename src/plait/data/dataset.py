"""Datasets: immutable descriptions of pipelines, which pickle and can be iterated many times."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from plait.data.iterator import DatasetIterator
from plait.data.settings import (
    AUTOTUNE,
    MOST_PINNED_THREADS,
    Cardinality,
    Settings,
    Tunable,
    pinned,
)
from plait.data.stage import Described, Stage
from plait.data.stages import batching, mapping, nesting, selection, shuffle, sources
from plait.data.stages.sources import Paths
from plait.support.errors import InputError
from plait.support.options import whole


def from_items(items: Iterable[Any]) -> Dataset:
    """The items of a list, the rows of an array, or those of anything with a length and indices."""
    kind = type(items).__name__
    if isinstance(items, str | bytes | Mapping | set | frozenset | Iterator):
        remedy = "use from_generator" if isinstance(items, Iterator) else "make a list of the items"
        raise InputError(f"from_items cannot take a {kind}: {remedy}")
    # A table of pandas or Arrow counts its rows, but is indexed and iterated by its columns.
    if hasattr(type(items), "columns") and hasattr(items, "shape"):
        raise InputError(f"from_items cannot take a {kind}: make a list of its rows")
    is_indexed = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    # A pandas series is indexed by its labels.
    is_kept = is_indexed and not isinstance(items, list) and not hasattr(items, "iloc")
    if not (is_kept or isinstance(items, Iterable)):
        raise InputError(f"from_items needs a list or an array, found {kind}")
    kept: Any = items if is_kept else tuple(items)
    return Dataset(sources.Items(kept))


def from_files(patterns: Paths) -> Dataset:
    """The paths, as strings, of files that are named, match a glob, or lie below a folder."""
    return Dataset(sources.Files(tuple(sources.matching_files(patterns))))


def from_lines(patterns: Paths, *, encoding: str = "utf-8") -> Dataset:
    """The lines of text files, without their ends."""
    return Dataset(sources.Lines(patterns, encoding))


def from_parquet(patterns: Paths, columns: Iterable[str] | None = None) -> Dataset:
    """The rows of Parquet files, as dicts."""
    names = [columns] if isinstance(columns, str) else columns
    return Dataset(sources.Parquet(patterns, None if names is None else list(names)))


def from_generator(function: Callable[[], Iterable[Any]]) -> Dataset:
    """What `function()` yields, at each iteration anew. It allows no checkpoint."""
    return Dataset(sources.Generated(function))


class Dataset(Described):
    """Made by the `from_` functions. Each method gives a new one."""

    def __init__(self, stage: Stage, settings: Settings | None = None) -> None:
        self._stage, self._settings = stage, settings or Settings()

    def __iter__(self) -> DatasetIterator:
        return DatasetIterator(self._stage, self._settings)

    def __repr__(self) -> str:
        return f"<Dataset {'.'.join(stage.label for stage in self._stage.chain())}>"

    @property
    def cardinality(self) -> Cardinality:
        """The number of elements, `INFINITE` or `UNKNOWN`."""
        return self._stage.cardinality

    def map(
        self,
        function: Callable[[Any], Any],
        *,
        parallelism: Tunable = AUTOTUNE,
        ordered: bool = True,
        processes: bool = False,
    ) -> Dataset:
        """`function` of each element. With a parallelism of 1 it runs on the consumer's thread."""
        if getattr(getattr(function, "__self__", function), "stateful", False) is True:
            raise InputError("map may call a stateful model out of order: use infer")
        threads = pinned("parallelism", parallelism, MOST_PINNED_THREADS)
        return self._then(mapping.Map(self._stage, function, threads, ordered, processes))

    def filter(self, predicate: Callable[[Any], object]) -> Dataset:
        return self._then(selection.Filter(self._stage, predicate))

    def flat_map(self, function: Callable[[Any], Iterable[Any]]) -> Dataset:
        """The elements of the dataset, list or generator that `function` gives for each element."""
        return self._then(nesting.FlatMap(self._stage, function))

    def interleave(
        self,
        function: Callable[[Any], Iterable[Any]],
        cycle_length: int = 16,
        block_length: int = 1,
        *,
        parallelism: Tunable = AUTOTUNE,
        ordered: bool = True,
    ) -> Dataset:
        """Like `flat_map`, but `cycle_length` take turns to give `block_length` elements."""
        cycle = whole("cycle_length", cycle_length, 1, MOST_PINNED_THREADS)
        block, threads = whole("block_length", block_length), pinned("parallelism", parallelism)
        return self._then(nesting.Interleave(self._stage, function, cycle, block, threads, ordered))

    def batch(self, size: int, *, drop_remainder: bool = False) -> Dataset:
        """Stacks each leaf of `size` elements along a new first axis."""
        return self._then(batching.Batch(self._stage, whole("size", size), bool(drop_remainder)))

    def padded_batch(
        self, size: int, *, pad_value: Any = 0, drop_remainder: bool = False
    ) -> Dataset:
        """Like `batch`, with every axis padded at its end to the longest in the batch."""
        size, drops = whole("size", size), bool(drop_remainder)
        return self._then(batching.PaddedBatch(self._stage, size, drops, pad_value))

    def bucket_by_length(
        self,
        length: Callable[[Any], int],
        boundaries: Sequence[int],
        batch_size: int | Sequence[int],
        *,
        pad_value: Any = 0,
    ) -> Dataset:
        """Padded batches of elements of similar length.

        Each boundary is the greatest length in its bucket, and one more bucket takes the rest.
        `batch_size` is one number, or one for each bucket.
        """
        limits = [whole("a boundary", boundary, 0) for boundary in boundaries]
        if any(low >= high for low, high in pairwise(limits)):
            raise InputError(f"boundaries must increase, found {limits}")
        given = batch_size if isinstance(batch_size, Iterable) else [batch_size] * (len(limits) + 1)
        if len(sizes := [whole("batch_size", size) for size in given]) != len(limits) + 1:
            raise InputError(f"there are {len(limits) + 1} buckets, and {len(sizes)} batch sizes")
        return self._then(batching.BucketByLength(self._stage, length, limits, sizes, pad_value))

    def unbatch(self) -> Dataset:
        return self._then(batching.Unbatch(self._stage))

    def shuffle(self, size: int, *, seed: int | None = None) -> Dataset:
        """Permutes each run of `size` elements, differently in each epoch of a later `repeat`."""
        seed = None if seed is None else whole("seed", seed, -math.inf)
        return self._then(shuffle.Shuffle(self._stage, whole("size", size), seed))

    def repeat(self, count: int | None = None) -> Dataset:
        """By default, for ever."""
        count = None if count is None else whole("count", count, 0)
        return self._then(selection.Repeat(self._stage, count))

    def take(self, count: int) -> Dataset:
        return self._then(selection.Take(self._stage, whole("count", count, 0)))

    def skip(self, count: int) -> Dataset:
        return self._then(selection.Skip(self._stage, whole("count", count, 0)))

    def shard(self, count: int, index: int) -> Dataset:
        """Every `count`th element, from number `index` on. A `shuffle` before it needs a seed."""
        count = whole("count", count)
        return self._then(selection.Shard(self._stage, count, whole("index", index, 0, count - 1)))

    def prefetch(self, size: Tunable = AUTOTUNE) -> Dataset:
        """Makes up to `size` elements ahead of the consumer, on a thread."""
        return self._then(mapping.Prefetch(self._stage, pinned("size", size)))

    def infer(self, model: Any) -> Dataset:
        """Runs a model on each element. An array or a tuple gives what calling the model gives.

        A mapping gives a dict of the outputs, and of its own entries that are not inputs.
        A stateful model gets the elements one at a time and in order, and allows no checkpoint.
        """
        kind = mapping.InferInTurn if getattr(model, "stateful", False) else mapping.Infer
        return self._then(kind(self._stage, model))

    def with_options(
        self,
        *,
        algorithm: str | None = None,
        cpu_budget: float | None = None,
        ram_budget: float | None = None,
    ) -> Dataset:
        """Settings for the whole pipeline's tuner. Those that are left out stay as they are.

        Args:
            algorithm: `"hill_climb"`, the default, or `"gradient_descent"`.
            cpu_budget: Cores' worth of CPU time. With 0, the cores that the process may use.
            ram_budget: Bytes in buffers. With 0, half of the memory that is available.
        """
        given: dict[str, Any] = {
            "algorithm": algorithm,
            "cpu_budget": cpu_budget,
            "ram_budget": ram_budget,
        }
        changes = {name: value for name, value in given.items() if value is not None}
        return Dataset(self._stage, replace(self._settings, **changes))

    def _then(self, stage: Stage) -> Dataset:
        return Dataset(stage, self._settings)
