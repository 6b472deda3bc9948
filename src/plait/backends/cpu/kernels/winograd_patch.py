"""The pixels behind one square of results of a 3 × 3 convolution, for Winograd's method."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from plait.backends.cpu.dsl import Expr, Index, Kernel, View, packed
from plait.backends.cpu.dsl.view import Count
from plait.ir import F32

# A channel's sum of squares over a patch, as a multiple of the faintest window's mean square. Each
# later addition rounds at an outlier's size, so the error does not shrink with more channels.
_MOST_CONTRAST = 2.0**18
# There the rounding of the points decides, and the multiple is of the window's whole sum.
_MOST_CONTRAST_IN_BFLOAT = 2.0**8
# A verdict on a patch has a bit for each window that holds only zeros, and this one.
HAS_OUTLIER = 1 << 16


class Patch:
    def __init__(self, k: Kernel, x: View, index: Sequence[Index], side: int) -> None:
        """The patch at `index` of the padded images x, [batch, y, x, channel]."""
        self._k, self._side = k, side
        self.image, self.top, self.left = index[0], index[1] * side, index[2] * side
        self._pixels = x.at(self.image).starting(self.top, self.left).opaque()
        # How many of its results lie inside the image.
        self.rows, self.columns = (
            side if (extent - 2) % side == 0 else k.minimum(extent - 2 - start, side)
            for start, extent in zip((self.top, self.left), x.shape[1:], strict=False)
        )

    def channel_vectors(self) -> Iterator[tuple[Index, Count]]:
        channels, lanes = self._pixels.shape[-1], self._k.lanes
        for c in self._k.range(0, channels, lanes):
            yield c, None if channels % lanes == 0 else channels - c

    def lines(self) -> tuple[list[View], list[Index]]:
        """Its lines of pixels, and the positions along each."""
        ys, xs = (self._clamped(self._side + 2, n + 2) for n in (self.rows, self.columns))
        return [self._pixels.at(y).opaque() for y in ys], xs

    def verdict(self, loudest: Expr) -> Expr:
        """Which windows its roundings would swamp, given its `loudest` channel's sum of squares."""
        k, side, taps = self._k, self._side, 9 * self._pixels.shape[-1]
        if self._pixels.dtype == F32:
            least = loudest * k.lift(taps).astype(F32) * (1 / _MOST_CONTRAST)
        else:
            least = loudest * (1 / _MOST_CONTRAST_IN_BFLOAT)

        # Each window holds one of the middle pixels, which so settle nearly every patch.
        middle = (1,) if side == 2 else (2, 3)
        ys, xs = ([k.minimum(i, n) for i in middle] for n in (self.rows, self.columns))
        verdict, squares = k.variable(0), k.scratch(side + 2, side + 2)
        in_doubt = reduce(Expr.__or__, (self._squares(i, j) < least for i in ys for j in xs))
        with k.when(in_doubt, rarely=True):
            for i, j in k.indices((self.rows + 2, self.columns + 2)):
                squares[i, j] = self._squares(i, j)
            for i, j in k.indices((self.rows, self.columns)):
                window = reduce(Expr.__add__, (squares[i + m, j + n] for m, n in np.ndindex(3, 3)))
                faint = k.select(window == 0, k.lift(1) << i * side + j, HAS_OUTLIER)
                verdict.value |= k.select(window < least, faint, 0)
        return verdict.value

    def restore_zeros(self, results: View, verdict: Expr) -> None:
        """Masks and padding are too common for the direct method."""
        k = self._k
        for i, j in k.indices((self.rows, self.columns)):
            with k.when(verdict >> i * self._side + j & 1 == 1):
                for c in k.range(0, results.shape[-1], k.lanes):
                    results.store(i, j, c, value=k.splat(0))

    def convolve_directly(self, results: View, filters: View, outputs: Index) -> None:
        """With the first `outputs` of the filters, [y, x, channel, output]."""
        k, side = self._k, self._side
        ys, xs = self._clamped(side, self.rows), self._clamped(side, self.columns)
        for c in k.range(0, outputs, k.lanes):
            totals = k.tile(side, side)
            for tap in k.indices(filters.shape[:3]):
                weights = filters.vector(*tap, c, count=outputs - c)
                seen = self._pixels.starting(*tap).opaque()
                for i, j in totals.cells():
                    pixel = widened(k.splat(seen[ys[i], xs[j], 0]))
                    totals[i, j] = k.fma(pixel, weights, totals[i, j])
            for i, j in totals.cells():
                results.store(i, j, c, value=totals[i, j])

    def _squares(self, y: Index, x: Index) -> Expr:
        """One pixel's sum of squares."""
        k, pixel = self._k, self._pixels.at(y, x)
        total = k.variable(k.splat(0))
        for c, count in self.channel_vectors():
            values = widened(pixel.vector(c, count=count))
            total.value = k.fma(values, values, total.value)
        return k.across(total.value, Expr.__add__)

    def _clamped(self, count: int, inside: Index) -> list[Index]:
        """Past the edge, any pixel will do for the results that are not written."""
        last = inside - 1
        return [
            i if i == 0 or isinstance(last, int) else self._k.minimum(i, last) for i in range(count)
        ]


def widened(pixel: Expr) -> Expr:
    return pixel if pixel.dtype == F32 else packed.from_bfloat(pixel)
