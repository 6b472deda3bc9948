"""Transposed convolution by its definition, for the channels whose filters are not finite.

The fast way multiplies zeros around the input, which such filters turn into NaN in results that
they do not reach.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from plait.backends.cpu.dsl import Expr, Index, Kernel, View
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.elementwise import Epilogue
from plait.ir import F32, dims
from plait.ops import Sweep
from plait.ops.window import ConvTranspose


def mend_transposed(
    k: Kernel,
    out: View,
    x: View,
    filters: View,
    flat: View,
    *operands: View,
    formula: Formula,
    op: ConvTranspose,
) -> None:
    """Images are [batch, *space, channel], and `filters` are [output, *taps, input].

    `flat` is the filters again, [output, ...], with the other axes in the order of memory.
    """
    *positions, outputs = out.shape
    size, inputs = dims.product(flat.shape[1:]), filters.shape[-1]
    for (channel,) in k.work(outputs, cycles=20 + size // 4, touches=(flat,)):
        zeros = k.variable(k.splat(0))
        for position, count in k.sweep(flat.shape[1:]):
            zeros.value += flat.vector(channel, *position, count=count) * 0
        with k.when(k.across(zeros.value, Expr.__add__).is_nan()):
            first = k.lift(channel) // (outputs // op.groups) * inputs
            for image, *place in k.indices(positions):
                total = k.variable(k.lift(0, F32))
                for pixel, weights in _taps(k, x.at(image), filters.at(channel), op.window, place):
                    for i in k.range(inputs):
                        total.value = k.fma(pixel[first + i], weights[i], total.value)
                finish = Epilogue(formula, out, operands).at(image, *place)
                finish(channel, value=k.splat(total.value), count=1)


def _taps(
    k: Kernel, x: View, filters: View, window: Sequence[Sweep], place: Sequence[Index]
) -> Iterator[tuple[View, View]]:
    """The pixels that reach a place in the result, each with the weights by which it does."""
    if not window:
        yield x, filters
        return
    sweep = window[0]
    for tap in k.range(sweep.size):
        start = k.lift(place[0]) + sweep.before - tap * sweep.dilation
        source = start // sweep.stride
        with k.when((start >= 0) & (start % sweep.stride == 0) & (source < x.shape[0])):
            yield from _taps(k, x.at(source), filters.at(tap), window[1:], place[1:])
