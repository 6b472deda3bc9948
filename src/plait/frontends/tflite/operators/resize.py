"""Resizing the height and the width of [batch, height, width, channels]."""

from __future__ import annotations

from plait import ops
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.registry import on_stored, plain
from plait.ir import F32, I64, Dim, Value, dims
from plait.ops.resize import Resample, Resize, as_real, counting

_AXES = (1, 2)


def old_and_new_sizes(op: Operation) -> list[tuple[Dim, Dim]]:
    if op.type == "RESIZE_BILINEAR":
        both = op.options.align_corners and op.options.half_pixel_centers
        op.b.need.that(not both, "it cannot align both corners and centres")
    pairs = list(zip(op.input(0, 4).shape[1:3], op.sizes(1, 2), strict=True))
    for size in (*pairs[0], *pairs[1]):
        op.b.need.at_most(1, size, "expected a size of at least {}, found {}")
    return pairs


@plain("RESIZE_BILINEAR")
def resize_bilinear(op: Operation) -> Value:
    b, x, options, pairs = op.b, op.input(0), op.options, old_and_new_sizes(op)
    alignment = "half_pixel" if options.half_pixel_centers else "asymmetric"
    old, new = zip(*pairs, strict=True)
    scales = b.cast(b.extents(new), F32) / b.cast(b.extents(old), F32)
    resize = Resize(_AXES, new, "linear", "align_corners" if options.align_corners else alignment)
    return b.apply(resize, x, scales)


@on_stored("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest_neighbor(op: Operation) -> Value:
    """Roundings decide the ties, so coordinates are computed in LiteRT's order, in float32."""
    b, options, tables = op.b, op.options, []
    for old, new in old_and_new_sizes(op):
        ends = dims.minimum(new - 1, 1) if options.align_corners else 0
        scale = as_real(b, old - ends, F32) / as_real(b, new - ends, F32)
        places = (counting(b, new, F32) + (0.5 if options.half_pixel_centers else 0)) * scale
        whole = b.apply(ops.Floor(), places)
        if options.align_corners:
            rounds_up = places - whole >= 0.5
            whole = whole + b.cast(rounds_up, F32)
        tables.append(b.reshape(b.cast(whole, I64), (new, 1)))
    return b.apply(Resample(_AXES), op.input(0), *tables)
