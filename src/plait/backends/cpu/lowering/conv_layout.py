"""Which convolutions run as a GEMM, and the layout and the padding in which they read images."""

from __future__ import annotations

import numpy as np

from plait import ops
from plait.backends.cpu.formula import Fused
from plait.backends.cpu.low_precision.ops import LowPrecision
from plait.ir import F32, Array, Node, Shape
from plait.ops.window import Filtering


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def is_depthwise(op: Filtering, filters: Shape) -> bool:
    return filters[:2] == (op.groups, 1) and op.groups > 1 and len(op.window) <= 2


def gemm_conv(node: Node) -> ops.Conv | None:
    """The node's convolution, if the GEMM runs it: unless it is plainly depthwise."""
    op = node.op.anchor if isinstance(node.op, Fused) else None
    op = op.inner if isinstance(op, LowPrecision) else op
    if not isinstance(op, ops.Conv):
        return None
    filters = node.inputs[1].data
    slides = filters is not None and is_depthwise(op, filters.shape) and np.isfinite(filters).all()
    return None if slides else op


def padding_of(node: Node) -> Array | None:
    """What a convolution's padding holds, if that is constant."""
    assert isinstance(node.op, Fused)
    return node.inputs[2].data if isinstance(node.op.anchor, LowPrecision) else np.zeros((), F32)


def margins(op: ops.Conv) -> tuple[Shape, Shape]:
    return (0, 0, *(w.before for w in op.window)), (0, 0, *(w.after for w in op.window))
