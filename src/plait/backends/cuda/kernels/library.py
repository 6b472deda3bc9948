"""The Triton code that is not generated. Generated kernels run with this module's names."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice

# A mask that adds this or less leaves nothing of a score, in float32.
HIDDEN = -1e9


@triton.jit
def greatest(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def least(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's own division of float32 is approximate, and of integers may be undefined."""
    if a.dtype == tl.float32:
        y = tl.div_rn(a, b)
    elif a.dtype == tl.float64:
        y = a / b
    else:
        y = tl.where(_is_awkward(b), a * b, a // _tamed(b))
    return y


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """With the sign of a."""
    return libdevice.fmod(a, b) if a.dtype.is_floating() else a % _tamed(b)


@triton.jit
def modulo(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """With the sign of b."""
    y = remainder(a, b)
    return tl.where((y != 0) & ((y < 0) != (b < 0)), y + b, y)


@triton.jit
def _is_awkward(b: tl.tensor) -> tl.tensor:
    return (b == 0) | (b == -1) if b.dtype.is_int_signed() else b == 0


@triton.jit
def _tamed(b: tl.tensor) -> tl.tensor:
    return tl.where(_is_awkward(b), 1, b)


@triton.jit
def power(x: tl.tensor, n: tl.tensor) -> tl.tensor:
    if x.dtype.is_floating():
        y = libdevice.pow(x, n)
    else:
        x, n = tl.broadcast(x, n)
        is_lost = (n < 0) & (x * x != 1 if x.dtype.is_int_unsigned() else tl.abs(x) != 1)
        y, n = tl.where(is_lost, 0, 1).to(x.dtype), tl.where(n < 0, n & 1, n)
        for _ in range(x.dtype.primitive_bitwidth):
            y = tl.where((n & 1) != 0, y * x, y)
            x, n = x * x, n >> 1
    return y


@triton.jit
def shift(x: tl.tensor, n: tl.tensor, left: tl.constexpr) -> tl.tensor:
    last: tl.constexpr = x.dtype.primitive_bitwidth - 1
    fits = (n >= 0) & (n <= last)
    n = tl.where(fits, n, last)
    y = x << n if left else x >> n
    return tl.where(fits, y, y << 1 if left else y >> 1)


@triton.jit
def checked(index: tl.tensor, size: tl.tensor, live: tl.tensor, fault: tl.tensor) -> tl.tensor:
    """The index from the start, or -1. `fault` is a flag, and an index that was out of range."""
    index, live = tl.broadcast(index.to(tl.int64), live)
    fits = (index >= -size) & (index < size)
    fault += tl.zeros(index.shape, tl.int32)
    tl.store(fault, 1, live & ~fits)
    tl.store(fault + 1, index, live & ~fits)
    return tl.where(fits, tl.where(index < 0, index + size, index), -1)


@triton.jit(do_not_specialize=["heads", "queries", "keys"])
def mend_hidden_rows(
    out: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    peaks: tl.tensor,
    heads: tl.int64,
    queries: tl.int64,
    keys: tl.int64,
    v_at: tl.tuple,
    bias_at: tl.tuple,
    peaks_at: tl.tuple,
    width: tl.constexpr,
    block: tl.constexpr,
    hidden: tl.constexpr,
    zero_nan: tl.constexpr,
) -> None:
    """Rows of attention that a mask hides wholly: it alone weighs the values, or gives NaN.

    Each `_at` is an offset and the strides. `out` is [batch, queries, heads, width].
    """
    tiles = tl.cdiv(queries, 16)
    head, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    batch, head = head // heads, head % heads
    rows, features = tile * 16 + tl.arange(0, 16)[:, None], tl.arange(0, block)[None, :]
    peak = tl.load(_element(peaks, peaks_at, batch, head, rows, 0), rows < queries, 0)
    if tl.sum((peak <= hidden).to(tl.int32)) > 0:
        total, count = tl.zeros((16, block), tl.float32), tl.zeros((16, 1), tl.float32)
        for start in range(0, keys, 16):
            across, down = start + tl.arange(0, 16)[None, :], start + tl.arange(0, 16)[:, None]
            live = (rows < queries) & (across < keys)
            scores = tl.load(_element(bias, bias_at, batch, head, rows, across), live, 0)
            weights = tl.where(live, tl.exp(scores.to(tl.float32)), 0.0)
            live = (down < keys) & (features < width)
            values = tl.load(_element(v, v_at, batch, head, down, features), live, 0)
            total += tl.dot(weights, values.to(tl.float32), input_precision="ieee")
            count += tl.sum(weights, 1, keep_dims=True)
        y = tl.where(peak == -float("inf"), 0.0 if zero_nan else float("nan"), total / count)
        place = out + ((batch * queries + rows) * heads + head) * width + features
        tl.store(place, y.to(out.dtype.element_ty), (peak <= hidden) & (features < width))


@triton.jit
def _element(
    start: tl.tensor, at: tl.tuple, i: tl.tensor, j: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    return start + at[0] + i * at[1] + j * at[2] + row * at[3] + column * at[4]
