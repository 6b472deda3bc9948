"""Rules that move per-channel constants into a convolution. Batch norm arrives as two of them."""

from __future__ import annotations

import numpy as np

from plait.ir import F32, Array, Value
from plait.ops import Builder
from plait.ops.window import Filtering
from plait.passes.patterns import const, op, var
from plait.passes.rewrite import rule

convolved = op(Filtering, var("x"), const("filters"), name="conv").named("y")


@rule((convolved | convolved + const("bias")) * const("scale"), exclusive=True)
def scale_into_filters(
    b: Builder, x: Value, conv: Filtering, filters: Value, bias: Value | None, scale: Value
) -> Value | None:
    factors = _per_channel(scale, filters)
    offsets = _per_channel(bias, filters) if bias else np.zeros(1, F32)
    if factors is None or offsets is None:
        return None
    with np.errstate(all="ignore"):
        scaled = filters.data * factors.reshape(-1, *[1] * (filters.rank - 1))
        scaled_bias = offsets * factors
    # Dead channels are common in trained models, but a scale must not underflow all of them.
    vanishes = np.abs(scaled).max(initial=0) < np.finfo(F32).tiny
    if vanishes or not (np.isfinite(scaled).all() and np.isfinite(scaled_bias).all()):
        return None
    y = b.apply(conv, x, b.constant(scaled))
    return y + _folded(b, np.multiply, bias, scale) if bias else y


@rule(convolved + const("bias") + const("shift"), exclusive=True)
def merge_biases(b: Builder, y: Value, filters: Value, bias: Value, shift: Value) -> Value | None:
    first, second = _per_channel(bias, filters), _per_channel(shift, filters)
    if first is None or second is None:
        return None
    with np.errstate(over="ignore"):
        overflows = not np.isfinite(first + second).all()
    return None if overflows else y + _folded(b, np.add, bias, shift)


def _folded(b: Builder, function: np.ufunc, first: Value, second: Value) -> Value:
    """The builder would leave a large one to the next sweep, and a chain would need many."""
    assert first.data is not None
    assert second.data is not None
    return b.constant(function(first.data, second.data))


def _per_channel(constant: Value, filters: Value) -> Array | None:
    """A finite constant as a vector, if it varies only along the convolution's channels."""
    data = constant.data
    assert data is not None
    shape = (1,) * (filters.rank - data.ndim) + data.shape
    fits = len(shape) == filters.rank and data.size == shape[1] in (1, filters.shape[0])
    # In a narrower type, the rounding after the convolution is part of what the model computes.
    return data.reshape(-1) if fits and data.dtype == F32 and np.isfinite(data).all() else None


RULES = (scale_into_filters, merge_biases)
