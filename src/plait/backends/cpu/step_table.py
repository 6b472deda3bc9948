"""The table that native code walks: a cluster's steps, bound to one set of sizes.

A decoder meets new sizes at every token, so binding must be quick. Each distinct formula is
evaluated once, and NumPy spreads the values over the table.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plait.backends.cpu.dispatch import WORD, FrameField, StepField, TableField
from plait.backends.cpu.dsl import LINE, Traced
from plait.backends.protocol import THREADS
from plait.ir import Array, Dim, Poly, Sizes, dims
from plait.support.memory_planner import aligned

# Sharing a step costs about a microsecond, and each claim of items a little.
_SHARED_STEP_CYCLES = 10_000
_CLAIM_CYCLES = 4_000
_CLAIMS_PER_LANE = 16
# A call can pause only between spans, so none takes much longer than this for each thread.
_SPAN_CYCLES = 30_000_000
_STEP_OVERHEAD_CYCLES = 20
_MOST_PIECES = 4096
# Keeps sums of estimates from overflowing. Anything past a budget pauses the call all the same.
_MOST_CYCLES = 2**40


class Operand(NamedTuple):
    base: int
    slot: int  # Among the offsets that only binding tells.
    offset: Dim  # From there, in bytes.


@dataclass(frozen=True)
class Launch:
    """A step, without its buffers: some hold weights that have been packed since."""

    function: int  # Its number in the cluster's library.
    kernel: Traced
    result_size: Dim
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class StepTable:
    table: Array
    lanes: int
    arena: int  # Where in the frame it starts.
    launches: Array  # For each step, the launch that it is, or is a piece of.


class _Family:
    """Formulas in the same symbols. From one signature to the next, most symbols stay the same."""

    def __init__(self, symbols: Iterable[str], polys: Sequence[Poly]) -> None:
        self.polys = polys
        self._symbols = sorted(symbols)
        self._last: tuple[list[int], Array] | None = None

    def evaluate(self, sizes: Sizes) -> Array:
        key, last = [sizes.values[name] for name in self._symbols], self._last
        if last is None or last[0] != key:
            last = self._last = key, np.array([sizes(poly) for poly in self.polys], np.int64)
        return last[1]


class _Formulas:
    """A vector of dimensions, each of which belongs to a launch."""

    def __init__(self, entries: Iterable[tuple[int, Dim]]) -> None:
        pairs = list(entries)
        self._owners = np.array([owner for owner, _ in pairs], int)
        formulas = [dim for _, dim in pairs]
        groups: dict[frozenset[str], list[Poly]] = defaultdict(list)
        for poly in dict.fromkeys(dim for dim in formulas if isinstance(dim, Poly)):
            groups[frozenset(dims.symbols(poly))].append(poly)
        self._families = [_Family(*group) for group in groups.items()]
        places = {poly: i for i, poly in enumerate(p for f in self._families for p in f.polys)}
        self._fixed = np.array([0 if isinstance(d, Poly) else d for d in formulas], np.int64)
        self._picks = np.array([places[d] if isinstance(d, Poly) else -1 for d in formulas], int)

    def evaluate(self, sizes: Sizes, live: Array) -> Array:
        try:
            values = np.concatenate([*(family.evaluate(sizes) for family in self._families), [0]])
        except (ZeroDivisionError, OverflowError):
            # A step that will not run may have sizes that make no sense.
            needed = set(self._picks[live[self._owners]].tolist())
            polys = enumerate(poly for family in self._families for poly in family.polys)
            values = np.array([*(sizes(p) if i in needed else 0 for i, p in polys), 0], np.int64)
        result: Array = self._fixed + values[self._picks]
        return result


class TableTemplate:
    def __init__(
        self, launches: Sequence[Launch], jumps: Mapping[int, int], base_count: int
    ) -> None:
        self._counters = aligned((FrameField.BASES + base_count) * WORD)
        self._functions = np.array([launch.function for launch in launches], np.int64)
        self._targets = np.zeros(len(launches), int)
        self._targets[list(jumps)] = list(jumps.values())
        # No span of shared steps includes a jump, or is entered but at its start.
        edges = np.zeros(len(launches) + 1, int)
        edges[[*jumps, *jumps.values()]] = 1
        self._blocks = edges.cumsum()

        def column(read: Callable[[Launch], Dim]) -> _Formulas:
            return _Formulas(enumerate(map(read, launches)))

        self._result_sizes = column(lambda launch: launch.result_size)
        self._items = column(lambda launch: launch.kernel.items)
        self._item_cycles = column(lambda launch: launch.kernel.item_cycles)
        self._scratch = column(lambda launch: launch.kernel.scratch_bytes)

        words: list[tuple[int, Dim]] = []
        slots: list[int] = []  # Whose offset each word includes. The last one's is zero.
        starts = []
        for number, launch in enumerate(launches):
            starts.append(len(words))
            for base, slot, offset in launch.operands:
                words += (number, base), (number, offset)
                slots += -1, slot
            words += ((number, dim) for dim in launch.kernel.dims)
            slots += [-1] * len(launch.kernel.dims)
        self._arguments = _Formulas(words)
        self._slots, self._starts = np.array(slots, int), np.array(starts, int)

    def bind(
        self,
        sizes: Sizes,
        code: Array,
        offsets: Sequence[int],
        unfit: Iterable[range],
        trap: int,
        stamp: int = 0,
    ) -> StepTable:
        """Steps with nothing to do are left out, and each `unfit` range becomes one `trap`.

        `code` has the functions' addresses. Given that of `stamp`, it runs between all steps.
        """
        threads, live, traps = sizes.values[THREADS], np.ones(len(self._functions), bool), []
        for steps in unfit:
            live[steps.start : steps.stop] = False
            traps.append(steps.start)
        live &= self._result_sizes.evaluate(sizes, live) > 0
        arguments = self._arguments.evaluate(sizes, live) + np.array(offsets)[self._slots]
        per_lane = int(self._scratch.evaluate(sizes, live).max(where=live, initial=LINE))
        items = self._items.evaluate(sizes, live) * live
        cycles = np.clip(self._item_cycles.evaluate(sizes, live), 1, _MOST_CYCLES)
        addresses = code[self._functions]
        addresses[traps], items[traps] = trap, 1

        # A long step is cut into pieces.
        piece = np.maximum(np.maximum(_SPAN_CYCLES // cycles, 4) * threads, items // _MOST_PIECES)
        pieces = -(-items // piece)
        positions = np.concatenate([[0], pieces.cumsum()])
        launch = np.repeat(np.arange(len(pieces)), pieces)
        first = (np.arange(len(launch)) - positions[launch]) * piece[launch]
        count = np.minimum(items[launch] - first, piece[launch])
        cycles = cycles[launch].astype(float)
        shared = (threads > 1) & (count > 1) & (count * cycles >= _SHARED_STEP_CYCLES)
        grain = np.maximum(_CLAIM_CYCLES // cycles, count // (threads * _CLAIMS_PER_LANE))

        table = np.zeros((len(launch), StepField.SIZE), np.int64)
        table[:, StepField.KERNEL] = addresses[launch]
        table[:, StepField.ARGUMENTS] = self._starts[launch]
        table[:, StepField.FIRST_ITEM], table[:, StepField.ITEMS] = first, count
        table[:, StepField.GRAIN] = np.maximum(grain, 1) * shared
        table[:, StepField.CYCLES] = np.minimum(
            count * cycles + _STEP_OVERHEAD_CYCLES, _MOST_CYCLES
        )
        table[:, StepField.TARGET] = positions[self._targets[launch]]
        blocks = self._blocks[launch]
        if stamp:
            table, blocks = _stamped(table, stamp), np.append(blocks.repeat(2), 0)
        table[:, StepField.ARGUMENTS] += TableField.STEPS + table.size
        longest = _mark_spans(table, blocks, _SPAN_CYCLES * threads)

        lanes, counter_row = threads if longest else 1, aligned(longest * WORD) + LINE
        scratch = self._counters + (lanes + 1) * counter_row
        header = len(table), lanes, self._counters // WORD, counter_row // WORD, scratch, per_lane
        words = np.concatenate([header, table.ravel(), arguments], dtype=np.int64)
        return StepTable(words, lanes, scratch + lanes * per_lane, launch)


def _stamped(table: Array, stamp: int) -> Array:
    """A jump lands on the stamp before its target. Each stamp's item is a row of the record."""
    stamped = np.zeros((2 * len(table) + 1, StepField.SIZE), np.int64)
    stamped[1::2] = table
    stamped[:, StepField.TARGET] *= 2
    stamped[::2, StepField.KERNEL], stamped[::2, StepField.ITEMS] = stamp, 1
    stamped[::2, StepField.FIRST_ITEM] = 1 + np.arange(len(table) + 1)
    return stamped


def _mark_spans(table: Array, blocks: Array, limit: int) -> int:
    """Join a block's shared steps, with those between them, and give the longest span's length."""
    (shared,) = table[:, StepField.GRAIN].nonzero()
    if not len(shared):
        return 0
    spent = table[:, StepField.CYCLES].cumsum()
    groups = (blocks + spent // limit)[shared]
    (breaks,) = (groups[1:] != groups[:-1]).nonzero()
    starts, ends = shared[[0, *(breaks + 1)]], shared[[*breaks, -1]]
    table[starts, StepField.SPAN] = lengths = ends - starts + 1
    table[starts, StepField.CYCLES] += spent[ends] - spent[starts]
    return int(lengths.max())
