"""Non-maximum suppression."""

from __future__ import annotations

from plait import ops
from plait.frontends.common.movement import flat
from plait.frontends.onnx.operators.operands import sole
from plait.frontends.onnx.operators.registry import lowers, sizes
from plait.frontends.onnx.operators.selection import unravelled
from plait.ir import F32, Value, dims
from plait.ops import Builder
from plait.ops.nms import Suppress
from plait.ops.selection import nonzero


@lowers("NonMaxSuppression")
def non_max_suppression(
    b: Builder,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Of equal scores the earlier wins. A box whose score is NaN is never chosen."""
    b.need.that(center_point_box in (0, 1), f"center_point_box is {center_point_box}")
    b.need.that(boxes.rank == 3, f"expected boxes of rank 3, found {boxes.type}")
    b.need.equal(4, boxes.shape[2], "expected {} numbers for each box, found {}")
    first, second = (b.apply(ops.Slice(2, start, 2), boxes) for start in (0, 2))
    if center_point_box:
        corners = first - second / 2, first + second / 2
    else:
        corners = b.minimum(first, second), b.maximum(first, second)
    (limit,) = sizes(b, sole(b, most, "its limit")) if most else [0]
    overlap = sole(b, iou_threshold, "iou_threshold") if iou_threshold else b.constant(0, F32)
    b.need.that(0 <= (overlap.scalar or 0) <= 1, f"{overlap.scalar} is not an overlap from 0 to 1")
    floor = [sole(b, score_threshold, "score_threshold")] if score_threshold else []

    op = Suppress(dims.minimum(dims.maximum(limit, 0), boxes.shape[1]))
    kept = b.apply(op, b.apply(ops.Concat(2), *corners), scores, overlap, *floor)
    places = nonzero(b, kept > -1)
    image, kind, _ = unravelled(b, places, kept.shape)
    columns = image, kind, b.apply(ops.Gather(0), flat(b, kept), places)
    return b.apply(ops.Concat(1), *(b.unsqueeze(column, 1) for column in columns))
