"""Non-maximum suppression."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plait.ir import F32, I64, Array, Dim, Needs, TensorType, dims
from plait.ops.primitive import Primitive


@dataclass(frozen=True)
class Suppress(Primitive):
    """For each image and class, up to `limit` boxes that overlap no better one that was kept.

    It takes boxes [images, n, 4], as their low corners and then their high ones; scores
    [images, classes, n]; the intersection over union above which boxes overlap; and optionally a
    floor that scores must exceed. It gives [images, classes, limit]: the boxes' numbers, and then
    -1s. Of equal scores the earlier is better, and NaN never counts.
    """

    limit: Dim

    def infer(
        self,
        need: Needs,
        boxes: TensorType,
        scores: TensorType,
        overlap: TensorType,
        *floor: TensorType,
    ) -> TensorType:
        need.kind("f", boxes, scores, overlap, *floor)
        need.that(boxes.dtype == F32, f"expected float32 boxes, found {boxes}")
        ranks = (boxes.rank, scores.rank, overlap.rank + sum(each.rank for each in floor))
        need.that(ranks == (3, 3, 0), f"{boxes} and {scores} are not boxes and scores")
        need.equal(4, boxes.shape[2], "expected {} numbers for each box, found {}")
        need.equal(boxes.shape[0], scores.shape[0], "{} images have boxes, and {} have scores")
        need.equal(boxes.shape[1], scores.shape[2], "there are {} boxes and {} scores")
        return TensorType(I64, (*scores.shape[:2], self.limit))

    def evaluate(
        self, boxes: Array, scores: Array, overlap: Array, floor: Array | None = None
    ) -> Array:
        (limit,) = dims.known([self.limit])
        kept = np.full((*scores.shape[:2], limit), -1)
        for image, kind in np.ndindex(scores.shape[:2]):
            row = scores[image, kind]
            queue = np.argsort(-row, kind="stable")
            queue = queue[~np.isnan(row[queue]) if floor is None else row[queue] > floor]
            for slot in range(limit):
                if not queue.size:
                    break
                best, rest = queue[0], queue[1:]
                kept[image, kind, slot] = best
                queue = rest[~_overlaps(boxes[image, best], boxes[image, rest], overlap)]
        return kept


def _overlaps(box: Array, others: Array, threshold: Array) -> Array:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.prod(-1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(-1) - shared
    return np.asarray((sides > 0).all(-1) & (shared / union > threshold))
