"""What `precision="int8"` means: a scale for each channel of weights, and each row of activations.

Nothing is calibrated, and a row's result depends on no other row.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from plait import ops
from plait.backends.cpu.low_precision.ops import LowPrecision, QuantiseRows
from plait.backends.cpu.lowering.byte_pairs import LIMIT
from plait.backends.cpu.target import Target
from plait.ir import F32, I32, Array, DType, Value
from plait.ops import Builder
from plait.ops.blocks import WideningMatMul
from plait.passes.patterns import const, op, var
from plait.passes.rewrite import Rule, rule

# With fewer inputs or outputs than this, rounding a row costs about what it saves.
_LEAST_SIZE = 64
_DEEPEST = 2**31 // (255 * 128)
# Weights at a time, which then stay in the cache.
_PIECE = 1 << 16


def rules(target: Target) -> list[Rule]:
    x, weights = var("x"), const("weights")

    @cache  # A backend packs once what several GEMMs share.
    def rounded(weights: Value, stored: DType) -> tuple[Value, Value, Value, Value] | None:
        """The levels, and each channel's scale, sum of levels, and that sum times 128."""
        assert weights.data is not None
        matrix = weights.data.view(stored)
        levels, scales = _by_channel(matrix.reshape(matrix.shape[-2:]).T, target)
        if not np.isfinite(scales).all():
            return None
        sums, constant = levels.sum(1, dtype=float), Builder().constant
        return (
            constant(levels.T.reshape(matrix.shape)),
            constant(scales),
            constant(sums, F32),
            constant(128 * sums, I32),
        )

    @rule(
        op(ops.MatMul, x, weights, name="product") | op(WideningMatMul, x, weights, name="product")
    )
    def multiply_in_int8(
        b: Builder, x: Value, weights: Value, product: ops.MatMul | WideningMatMul
    ) -> Value | None:
        assert weights.data is not None
        stored = product.source if isinstance(product, WideningMatMul) else weights.dtype
        *batch, depth, columns = weights.data.view(stored).shape
        suits = min(depth, columns) >= _LEAST_SIZE and depth <= _DEEPEST and set(batch) <= {1}
        if x.dtype != F32 or not suits or not (parts := rounded(weights, stored)):
            return None
        levels, scales, sums, shifts = parts
        rounding = QuantiseRows()
        rows, steps, lows = b.node(rounding, [x], rounding.result_types(b.need, x.type)).outputs
        total = b.apply(LowPrecision(ops.MatMul()), rows, levels)
        if target.byte_type(rows.dtype) != rows.dtype:
            total += shifts
        return (b.cast(total, F32) * steps + lows * sums) * scales

    return [multiply_in_int8]


def _by_channel(channels: Array, target: Target) -> tuple[Array, Array]:
    levels, scales = np.empty(channels.shape, np.int8), np.empty(len(channels), F32)
    step = max(_PIECE // channels.shape[1], 1)
    for part in (slice(top, top + step) for top in range(0, len(channels), step)):
        weights = channels[part].astype(F32, order="C")
        with np.errstate(all="ignore"):
            # Rounding may add a half to each of a sum's four weights.
            scale = _largest_sums(weights) / (LIMIT - 2) if target.sums_pairs else 0
            scales[part] = scale = np.maximum(np.abs(weights).max(1) / 127, scale)
            levels[part] = np.rint(weights / np.where(scale > 0, scale, 1)[:, None])
    return levels, scales


def _largest_sums(weights: Array) -> Array:
    """For each channel, of the weights of one sign that the GEMM adds up in 16 bits."""
    words = np.pad(weights, [(0, 0), (0, -weights.shape[1] % 8)]).reshape(len(weights), -1, 8)
    sums = [[words[..., half + byte] for byte in (0, 1, 4, 5)] for half in (0, 2)]
    doubled = [(np.abs(sum(x)) + sum(map(np.abs, x))).max(1) for x in sums]
    return np.asarray(np.max(doubled, 0) / 2)
