"""Softmax and layer norm: a few passes over each row while it is in the first-level cache."""

from __future__ import annotations

import math
from functools import partial

from plait.backends.cpu.dsl import Expr, Index, Kernel, View
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.approximations import decay, log1p
from plait.backends.cpu.kernels.elementwise import Epilogue
from plait.ir import F32, F64, dims


class _Sum:
    """The sum of a row's vectors: in float64, unless the row is known to be too short to drift."""

    def __init__(self, k: Kernel, length: Index) -> None:
        short = isinstance(length, int) and length <= 256 * k.lanes
        self._k, self._total = k, k.variable(k.splat(0, F32 if short else F64))

    def add(self, vector: Expr) -> None:
        so_far = self._total.value
        self._total.value = so_far + vector.astype(so_far.dtype)

    def result(self) -> Expr:
        return self._k.across(self._total.value, Expr.__add__).astype(F32)


def larger(k: Kernel, a: Expr, b: Expr) -> Expr:
    """For a softmax's peak. It may drop a NaN, which reaches the sum all the same."""
    return k.select(a > b, a, b)


def softmax(k: Kernel, out: View, x: View) -> None:
    """Along the last axis."""
    length = out.shape[-1]
    for index in k.work(*out.shape[:-1], cycles=60 + length, flops=out.shape):
        row, logits = out.at(*index), x.at(*index)
        largest = k.variable(k.splat(-math.inf))
        for i, count in k.vectors(length):
            vector = k.padded(logits.vector(i, count=count), count, -math.inf)
            largest.value = larger(k, vector, largest.value)
        peak, total = k.splat(k.across(largest.value, partial(larger, k))), _Sum(k, length)
        for i, count in k.vectors(length):
            vector = decay(k, logits.vector(i, count=count) - peak)
            row.store(i, value=vector, count=count)
            total.add(k.padded(vector, count, 0))
        scale = 1 / total.result()
        for i, count in k.vectors(length):
            row.store(i, value=row.vector(i, count=count) * scale, count=count)


def log_softmax(k: Kernel, out: View, x: View) -> None:
    """Along the last axis. As in the decomposition, the sum leaves out one largest term."""
    length = out.shape[-1]
    for index in k.work(*out.shape[:-1], cycles=100 + length, flops=out.shape):
        row, logits = out.at(*index), x.at(*index)
        largest = k.variable(k.splat(-math.inf))
        for i, count in k.vectors(length):
            vector = k.padded(logits.vector(i, count=count), count, -math.inf)
            largest.value = k.maximum(largest.value, vector)
        peak = k.splat(k.across(largest.value, k.maximum))
        peaks, others = _Sum(k, length), _Sum(k, length)
        for i, count in k.vectors(length):
            shifted = k.padded(logits.vector(i, count=count) - peak, count, -math.inf)
            peaks.add((shifted == 0).astype(F32))
            others.add(k.select(shifted == 0, 0, decay(k, shifted)))
        normaliser = k.splat(log1p(k, others.result() + (peaks.result() - 1)))
        for i, count in k.vectors(length):
            row.store(i, value=logits.vector(i, count=count) - peak - normaliser, count=count)


def layer_norm(
    k: Kernel,
    out: View,
    x: View,
    *operands: View,
    formula: Formula,
    row_rank: int,
    epsilon: float,
    centred: bool,
) -> None:
    """Over the last `row_rank` axes. The variance has its own pass, so nothing cancels."""
    shape = out.shape[-row_rank:]
    size = dims.product(shape)

    def mean(row: View, centre: Expr | None, squared: bool) -> Expr:
        total = _Sum(k, size)
        for position, count in k.sweep(shape):
            vector = row.vector(*position, count=count)
            vector = k.padded(vector if centre is None else vector - centre, count, 0)
            total.add(vector * vector if squared else vector)
        return total.result() / k.lift(size).astype(F32)

    flops = 1 + len(formula.terms), *out.shape
    for index in k.work(*out.shape[:-row_rank], cycles=80 + size, flops=flops):
        row, finish = x.at(*index), Epilogue(formula, out, operands).at(*index)
        centre = k.splat(mean(row, None, squared=False) if centred else 0)
        scale = k.splat(1 / (mean(row, centre, squared=True) + epsilon).sqrt())
        for position, count in k.sweep(shape):
            normalised = (row.vector(*position, count=count) - centre) * scale
            finish(*position, value=normalised, count=count)
