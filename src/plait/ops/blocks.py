"""Ops on block-quantised and 16-bit weights, which stay packed where a backend has a kernel.

Quantised weights are one input for each segment of their encoding, as [rows, superblocks, length].
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import or_

import numpy as np

from plait.ir import F32, I32, Dim, DType, Needs, TensorType, Value, describe, dims
from plait.ops.builder import Builder
from plait.ops.composites import Composite
from plait.ops.conversion import BitCast, widened
from plait.ops.elementwise import Abs, Round, Shift
from plait.ops.encodings import HALF, WORD, Bits, Encoding, Field
from plait.ops.evaluator import builder_for
from plait.ops.indexing import Gather
from plait.ops.movement import Concat
from plait.ops.reduce import ReduceMax
from plait.support.limits import require_memory

LARGEST_ACTIVATION = 127
# A block of activations that are no larger counts as zeros, since its scale would have no inverse.
NEGLIGIBLE_PEAK = 1e-36
_FLOAT16 = np.dtype(np.float16)
# In weights. Each step of their decoding makes an array of so many.
_DECODED_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class PackedMatMul(Composite):
    """x @ weights.T for x of [..., depth].

    The segments of several matrices may follow each other, and stand for all their rows in turn.
    So Q, K and V are one GEMM, and no copy of them is made to join them.
    """

    encoding: Encoding

    def infer(self, need: Needs, *inputs: TensorType) -> TensorType:
        """Stated, since a model has hundreds of these and the decomposition is long."""
        x, *segments = inputs
        need.that(x.dtype == F32 and x.rank > 0, f"expected rows of float32, found {x}")
        extents = [_extent(need, self.encoding, each) for each in self.encoding.matrices(segments)]
        for _, depth in extents:
            need.equal(x.shape[-1], depth, "the inner sizes of a product differ: {} and {}")
        return x.with_shape((*x.shape[:-1], sum(rows for rows, _ in extents)))


class BlockMatMul(PackedMatMul):
    """Each block of x is scaled and rounded to int8."""

    def decompose(self, b: Builder, x: Value, *segments: Value) -> Value:
        weights, block = _matrix(b, self.encoding, segments), self.encoding.layout.block
        depth = weights.shape[0]
        blocks = b.reshape(x, (*x.shape[:-1], depth // block, block))
        peak = b.apply(ReduceMax((x.rank,)), b.apply(Abs(), blocks))
        inverse = b.where(peak > NEGLIGIBLE_PEAK, LARGEST_ACTIVATION / peak, 0)
        levels = b.apply(Round(), blocks * inverse)
        rounded = b.reshape(levels * (peak / LARGEST_ACTIVATION), (*x.shape[:-1], depth))
        return rounded @ weights


class DequantisingMatMul(PackedMatMul):
    """x stays float32."""

    def decompose(self, b: Builder, x: Value, *segments: Value) -> Value:
        return x @ _matrix(b, self.encoding, segments)


@dataclass(frozen=True)
class BlockGather(Composite):
    """The rows of the weights that a vector of indices names, as float32."""

    encoding: Encoding
    kinds = "i"

    def decompose(self, b: Builder, indices: Value, *segments: Value) -> Value:
        b.need.that(indices.rank == 1, f"expected a vector of indices, found {indices.type}")
        rows = [b.apply(Gather(0), _typed(b, segment), indices) for segment in segments]
        return dequantised(b, self.encoding, rows)


def _matrix(b: Builder, encoding: Encoding, segments: Sequence[Value]) -> Value:
    """[depth, rows]. Constants are decoded now, since no pass folds a result that outgrows them."""
    if len(matrices := encoding.matrices(segments)) > 1:
        work = builder_for(b, *segments)
        return work.apply(Concat(1), *(_matrix(b, encoding, each) for each in matrices))
    arrays = [segment.data for segment in segments if segment.data is not None]
    if len(arrays) < len(segments):
        return b.transpose_matrices(dequantised(b, encoding, segments))
    rows, depth = dims.known([segments[0].shape[0], segments[0].shape[1] * encoding.superblock])
    require_memory(rows * depth * F32.itemsize, f"{describe(b.sources)}: its weights as floats")
    matrix, step = np.empty((depth, rows), F32), _DECODED_AT_ONCE // max(depth, 1) + 1
    for top in range(0, rows, step):
        work = builder_for(b, *segments)
        with work.active():
            parts = [work.constant(array[top : top + step]) for array in arrays]
            matrix.T[top : top + step] = dequantised(work, encoding, parts).data
    return b.constant(matrix)


def dequantised(b: Builder, encoding: Encoding, segments: Sequence[Value]) -> Value:
    """[rows, depth]"""
    layout, (rows, count, _) = encoding.layout, segments[0].shape
    whole = _extent(b.need, encoding, [segment.type for segment in segments])

    def per_block(segment: int, steps: Field | None) -> Value:
        number = widened(b, _typed(b, segments[segment]))
        return b.unsqueeze(number * _numbers(b, steps, segments) if steps else number, 3)

    levels = _numbers(b, layout.levels, segments) - layout.zero
    levels = b.reshape(levels, (rows, count, encoding.superblock // layout.block, layout.block))
    weights = per_block(layout.scale, layout.scale_steps) * levels
    if layout.minimum is not None:
        minimum = per_block(layout.minimum, layout.minimum_steps)
        weights = weights - minimum if layout.minimum_steps else weights + minimum
    return b.reshape(weights, whole)


def _extent(need: Needs, encoding: Encoding, segments: Sequence[TensorType]) -> tuple[Dim, Dim]:
    rows, count, _ = segments[0].shape
    for found, segment in zip(segments, encoding.layout.segments, strict=True):
        dtype = HALF if found.dtype == _FLOAT16 else found.dtype
        if dtype != segment.dtype or found.shape != (rows, count, segment.length):
            need.that(False, f"{found} is no segment of {encoding.name}")
    return rows, count * encoding.superblock


def _typed(b: Builder, segment: Value) -> Value:
    """The bits of a float16 as that type. A constant needs no `BitCast`, which delegates lack."""
    if segment.dtype != HALF:
        return segment
    if segment.data is None:
        return b.apply(BitCast(_FLOAT16), segment)
    return b.constant(segment.data.view(_FLOAT16))


def _numbers(b: Builder, field: Field, segments: Sequence[Value]) -> Value:
    """[rows, superblocks, numbers], as float32."""

    def piece(position: int, segment: int) -> Value | None:
        found = [(*number, None, None)[position] for number in field.numbers]
        own = [bits if bits and bits.segment == segment else Bits(segment, 0, 0) for bits in found]
        if not any(bits.width for bits in own):
            return None
        _, starts, widths = np.array(own).T
        places, shifts = np.divmod(starts, 8 * segments[segment].dtype.itemsize)
        below = [sum(bits.width for bits in number[:position]) for number in field.numbers]
        words = b.cast(b.apply(Gather(2), segments[segment], b.constant(places)), WORD)
        low = b.apply(Shift(left=False), words, b.constant(shifts, WORD))
        masked = low & b.constant((1 << widths) - 1, WORD)
        return b.apply(Shift(left=True), masked, b.constant(below, WORD))

    positions = range(max(map(len, field.numbers)))
    pieces = filter(None, (piece(*each) for each in product(positions, range(len(segments)))))
    whole = b.cast(reduce(or_, pieces), I32)
    if field.is_signed:
        whole = b.where(whole < 1 << field.width - 1, whole, whole - (1 << field.width))
    return b.cast(whole, F32)


@dataclass(frozen=True)
class WideningMatMul(Composite):
    """x @ weights in float32, for weights that stay the bits of a float16 or a bfloat16."""

    source: DType

    def decompose(self, b: Builder, x: Value, bits: Value) -> Value:
        return x @ widened(b, b.apply(BitCast(self.source), bits))
