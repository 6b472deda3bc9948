"""The pixels behind one square of results of a 3 × 3 convolution, for Winograd's method."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

from plait.backends.cpu.dsl import Expr, Index, Kernel, View, narrow
from plait.backends.cpu.dsl.view import Count
from plait.ir import BOOL, F32

# How many times the sum of squares of its faintest window a patch may have. Ordinarily it is 4.
_MOST_CONTRAST, _MOST_CONTRAST_IN_BFLOAT = 2.0**12, 2.0**8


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

    def has_outlier(self, squares: Expr) -> Expr:
        """Whether its roundings would swamp a window, given its sum of `squares` in each lane."""
        k, is_narrow = self._k, self._pixels.dtype != F32
        least = squares * (1 / (_MOST_CONTRAST_IN_BFLOAT if is_narrow else _MOST_CONTRAST))

        def is_faint(top: Index, left: Index, extent: int) -> Expr:
            excess = k.variable(-least)
            for i, j in k.indices((extent, extent)):
                for c, count in self.channel_vectors():
                    values = widened(self._pixels.vector(top + i, left + j, c, count=count))
                    excess.value = k.fma(values, values, excess.value)
            return k.across(excess.value, Expr.__add__) < 0

        # Each window holds one of the middle pixels, which so settle nearly every patch.
        middle = (1,) if self._side == 2 else (2, 3)
        ys, xs = ([k.minimum(i, n) for i in middle] for n in (self.rows, self.columns))
        found = k.variable(k.lift(False, BOOL))
        with k.when(reduce(Expr.__or__, (is_faint(i, j, 1) for i in ys for j in xs))):
            for i, j in k.indices((self.rows, self.columns)):
                found.value |= is_faint(i, j, 3)
        return found.value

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

    def _clamped(self, count: int, inside: Index) -> list[Index]:
        """Past the edge, any pixel will do for the results that are not written."""
        last = inside - 1
        return [
            i if i == 0 or isinstance(last, int) else self._k.minimum(i, last) for i in range(count)
        ]


def widened(pixel: Expr) -> Expr:
    return pixel if pixel.dtype == F32 else narrow.from_bfloat(pixel)
