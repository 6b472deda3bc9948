"""Makes int8 weights safe for an instruction that sums its products in 16 bits.

Without VNNI, the fast way to multiply bytes sums each pair of products in 16 bits, and saturates.
No input can make it do so while the positive weights in a sum add up to at most 128, and so do the
negative ones. Trained weights are mostly small, so the few that pass this limit are cut to it, and
their excess becomes further lines of the panel. The result is exact.
"""

from __future__ import annotations

import numpy as np

from plait.backends.cpu.lowering.schedule import Schedule
from plait.backends.tensor import Tensor
from plait.ir import I32, Array
from plait.support.memory_planner import aligned

LIMIT = np.iinfo(np.int16).max // 255
# What a line takes, by how many words share a sum, where widening its bytes instead takes 1.
_COSTS, _EXCESS_COST = {1: 0.7, 2: 0.58}, 0.85


def without_excess(s: Schedule, panels: Tensor, run: int) -> tuple[Tensor | None, int]:
    """Cuts the panels in place. Gives the table that `add_excess` reads, and the words of a sum.

    The depth is in runs of so many bytes, each padded to whole words. Weights with too much excess
    are left as they are, for the kernel that widens them.
    """
    words = panels.array()
    assert words is not None
    *outer, depth, width = words.shape
    lines = words.view(np.int8).reshape(-1, width, 2, 2)
    over = {
        span: _overflowing(lines, span) for span in _COSTS if span == 1 or run % (4 * span) == 0
    }
    cost, span = min((_COSTS[n] + _EXCESS_COST * len(over[n]) / len(lines), n) for n in over)
    if cost >= 1:
        return None, 0
    numbers, parts = [over[span]], [_cut(lines, over[span], span)]
    # What is cut from two words can be too much for one.
    again = _overflowing(parts[0], 1)
    numbers, parts = [*numbers, numbers[0][again]], [*parts, _cut(parts[0], again, 1)]
    number, excess = np.concatenate(numbers), np.concatenate(parts).reshape(-1, 4 * width)
    is_needed = excess.any(1)
    panel, place = np.divmod(number[is_needed], depth)
    per_run = -(-run // 4)
    lists = 2 * panel + ((place % per_run == per_run - 1) & (run % 4 > 0))
    table = _table(len(lines) // depth, lists, place, excess[is_needed].view(I32))
    headers = s.constant(table).sliced(0, 0, 4 * len(lines) // depth)
    return headers.split(0, *outer, 4), span


def _overflowing(lines: Array, span: int) -> Array:
    """The numbers of the lines in every group of `span` where some sum passes the limit."""
    groups = lines.reshape(-1, span, lines.shape[1] * 2, 2)
    terms = [groups[:, word, :, byte].astype(np.int16) for word in range(span) for byte in range(2)]
    greater_side = np.abs(sum(terms)) + sum(map(np.abs, terms))  # Twice over.
    (found,) = np.nonzero((greater_side > 2 * LIMIT).any(1))
    return np.asarray(found[:, None] * span + np.arange(span)).ravel()


def _cut(lines: Array, numbers: Array, span: int) -> Array:
    """In each sum, earlier weights take what room there is. Gives what the lines lose."""
    before = lines[numbers].reshape(-1, span, *lines.shape[1:])
    kept, room = before.copy(), np.full((2, *before[:, 0, ..., 0].shape), LIMIT, np.int16)
    for word, byte in np.ndindex(span, 2):
        kept[:, word, ..., byte] = own = np.clip(before[:, word, ..., byte], -room[0], room[1])
        room -= np.maximum([-own, own], 0)
    lines[numbers] = kept.reshape(-1, *lines.shape[1:])
    return np.asarray(before - kept).reshape(-1, *lines.shape[1:])


def _table(panels: int, lists: Array, places: Array, lines: Array) -> Array:
    """A header for each panel, then the lines, and then their places in the depth.

    A header holds the distances to its own of both, how many are for whole words, and their total.
    """
    order, width = np.argsort(lists, kind="stable"), lines.shape[1]
    bounds, own = np.searchsorted(lists[order], np.arange(2 * panels + 1)), 4 * np.arange(panels)
    first, top = bounds[:-1:2], aligned(4 * panels)
    distances = top + first * width - own, top + lines.size + first - own
    headers = np.column_stack([*distances, bounds[1::2] - first, bounds[2::2] - first]).ravel()
    parts = np.pad(headers, (0, top - len(headers))), lines[order].ravel(), places[order]
    return np.concatenate(parts, dtype=I32)
