"""Which 3 × 3 convolutions go by Winograd's method, and on patches of what size."""

from __future__ import annotations

import numpy as np

from plait import ops
from plait.backends.cpu.kernels.tiling import choose_tiling
from plait.backends.cpu.kernels.winograd import transformed_filters, winograd
from plait.backends.cpu.lowering.gemm import packed_panels
from plait.backends.cpu.lowering.schedule import Schedule
from plait.backends.cpu.lowering.shape_fixer import Result
from plait.backends.tensor import Tensor
from plait.ir import F32, Array, Dim, dims

# Fetching filters from memory takes as long as so many patches take to be multiplied by them.
_PATCHES_PER_FETCH = {4: 16, 8: 16, 16: 32}  # By the lanes of a vector.
# What a vector costs at each point, going in and coming out, in multiply-adds.
_TRANSFORM = 7
_LEAST_GAIN = 1.2


def patch_side(op: ops.Conv, padded: Tensor, filters: Tensor, lanes: int) -> int | None:
    """The cheapest, unless that is the direct method."""
    window = [(sweep.size, sweep.stride, sweep.dilation) for sweep in op.window]
    weights, is_bfloat16 = filters.array(), padded.dtype != F32
    if weights is None or weights.dtype != F32 or window != [(3, 1, 1)] * 2 or op.groups > 1:
        return None
    columns, channels = weights.shape[:2]
    if not weights.size or not padded.is_adjacent(1) or (is_bfloat16 and channels % 2):
        return None
    if not np.isfinite(weights).all() or _may_rely_on_exactness(weights):
        return None
    height, width = (_typical_extent(extent - 2) for extent in padded.shape[2:])
    vectors_in, vectors_out = -(-channels // lanes), -(-columns // lanes)
    products = channels * vectors_out / (2 if is_bfloat16 else 1)

    def cost(side: int) -> float:
        patches: int = -(-height // side) * -(-width // side)
        transforms = patches * _TRANSFORM * (vectors_in + vectors_out)
        multiplying = max(patches, _PATCHES_PER_FETCH[lanes]) * products
        return float((side + 2) ** 2 * (multiplying + transforms))

    # The larger patch magnifies roundings more than bfloat16 can bear.
    side = 2 if is_bfloat16 else min(2, 4, key=cost)
    return side if cost(side) * _LEAST_GAIN < 9 * height * width * products else None


def _may_rely_on_exactness(weights: Array) -> bool:
    """Filters that were designed and not trained: for counts, averages, masks and norms.

    A patch's roundings reach all its results, which would lose their exact zeros and their signs.
    """
    rows = weights.reshape(len(weights), -1)
    is_one_sided = (rows.min(axis=1) < 0) != (rows.max(axis=1) > 0)
    return bool(is_one_sided.any() or (weights == np.rint(weights)).all())


def _typical_extent(extent: Dim) -> int:
    """Images of any size tend to be larger than `dims.typical` supposes of an axis."""
    return extent if isinstance(extent, int) else 3 * dims.typical(extent)


def add_winograd(s: Schedule, result: Result, padded: Tensor, filters: Tensor, side: int) -> None:
    weights = filters.array()
    assert weights is not None
    columns, channels = weights.shape[:2]
    images = result.out, padded.resized(1, channels), *result.operands
    out, x, *operands = (t.transposed([0, 2, 3, 1]) for t in images)
    target = s.suiting(out, x, *operands)
    tiling = choose_tiling(target, columns)
    matrix = s.constant(transformed_filters(weights, side)).transposed([1, 2, 0])
    run = 0 if padded.dtype == F32 else channels
    panels = packed_panels(s, matrix, 0, tiling.vectors * target.lanes, run)
    s.add(
        winograd,
        out,
        x,
        panels,
        filters.transposed([2, 3, 1, 0]),
        *operands,
        pointwise_from=4,
        target=target,
        formula=result.formula,
        tiling=tiling,
        side=side,
    )
