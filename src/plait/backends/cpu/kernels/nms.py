"""Non-maximum suppression.

Candidates come off a heap, so those that the limit makes needless are never sorted. Each is
compared only with the boxes that were kept, a vector of them at a time.
"""

from __future__ import annotations

from collections.abc import Sequence

from plait.backends.cpu.dsl import Expr, Index, Kernel, View
from plait.backends.cpu.kernels.sorting import Entries, entry_of, sort_key
from plait.ir import BOOL, I64

_CORNERS = 4


def suppress(
    k: Kernel, out: View, boxes: View, scores: View, overlap: View, floor: View | None = None
) -> None:
    images, classes, limit = out.shape
    length = scores.shape[2]
    queue, kept = Entries(k, length), k.scratch(_CORNERS, limit)
    for image, kind in k.work(images, classes, cycles=8 * length + 8):
        waiting = k.variable(_enqueue(k, queue, scores.at(image, kind), floor))
        taken = k.variable(0)
        for _ in k.as_long_as(lambda: (waiting.value > 0) & (taken.value < limit)):  # noqa: B023
            number = -queue.pop(waiting.value).position
            waiting.value -= 1
            box = [boxes[image, number, corner] for corner in range(_CORNERS)]
            with k.when(~_overlaps_any(k, box, kept, taken.value, overlap[()])):
                for corner, coordinate in enumerate(box):
                    kept[corner, taken.value] = coordinate
                out[image, kind, taken.value] = number
                taken.value += 1
        for slot, count in k.vectors(taken.value, limit):
            out.store(image, kind, slot, value=k.splat(-1, I64), count=count)


def _enqueue(k: Kernel, queue: Entries, scores: View, floor: View | None) -> Expr:
    """Make a heap of the boxes that count, and give their number."""
    bar = None if floor is None else floor[()]

    def counts(score: Expr) -> Expr:
        return ~score.is_nan() if bar is None else score > bar

    size = k.variable(0)
    for start, count in k.vectors(scores.shape[0]):
        with k.when(k.across(counts(scores.vector(start, count=count)), Expr.__or__)):
            for i in k.range(start, start + (k.lanes if count is None else count)):
                # Positions are negated, so that the earlier of equals is the greater.
                queue[size.value] = entry_of(k, sort_key(k, scores[i]), -i)
                size.value += counts(scores[i]).astype(I64)
    queue.heapify(size.value)
    return size.value


def _area(box: Sequence[Expr]) -> Expr:
    return (box[2] - box[0]) * (box[3] - box[1])


def _overlaps_any(k: Kernel, box: Sequence[Expr], kept: View, size: Index, threshold: Expr) -> Expr:
    start, found = k.variable(0), k.variable(k.lift(0, BOOL))
    for _ in k.as_long_as(lambda: (start.value < size) & ~found.value):
        count = k.minimum(size - start.value, k.lanes)
        others = [kept.vector(corner, start.value, count=count) for corner in range(_CORNERS)]
        height, width = (
            k.minimum(box[i + 2], others[i + 2]) - k.maximum(box[i], others[i]) for i in range(2)
        )
        shared = height * width
        ratio = shared / (_area(box) + _area(others) - shared)
        overlaps = (height > 0) & (width > 0) & (ratio > threshold) & k.first_lanes(count)
        found.value = k.across(overlaps, Expr.__or__)
        start.value += k.lanes
    return found.value
