"""A GEMM of few columns, as one dot product for each result. It serves linear models in float64."""

from __future__ import annotations

from plait.backends.cpu.dsl import Expr, Kernel, View

# Each column reads all of A, so wider products are left to NumPy's BLAS.
MOST_COLUMNS = 32


def dot_products(k: Kernel, out: View, a: View, columns: View) -> None:
    """a is [*rows, depth], and `columns` is the transpose of B."""
    depth = columns.shape[1]
    for *row, column in k.work(*out.shape, cycles=10 + depth // 2, flops=(2, depth, *out.shape)):
        total = k.variable(k.splat(0, out.dtype))
        for start, count in k.vectors(depth):
            pair = a.vector(*row, start, count=count), columns.vector(column, start, count=count)
            x, weights = (k.padded(vector, count, 0) for vector in pair)
            total.value = k.fma(x, weights, total.value)
        out[*row, column] = k.across(total.value, Expr.__add__)
