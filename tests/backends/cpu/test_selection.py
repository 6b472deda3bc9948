"""The kernels that find positions, between guard pages."""

import numpy as np
import pytest

from tests.backends.cpu.guards import check, grid
from tests.cases.table import SPECIAL, extremes


def spiced(inputs):
    """Many ties, and the type's extremes here and there."""
    x = inputs["x"].round(1) if inputs["x"].dtype.kind == "f" else inputs["x"]
    rare = SPECIAL if x.dtype.kind == "f" else extremes(x.dtype)
    x.flat[3::11] = np.resize(rare, x.flat[3::11].size)
    return {"x": x}


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_extremes(dtype):
    text = """
        y = ArgMax(x, axis=1); y1 = ArgMin(x, axis=1, select_last_index=1)
        y2 = ArgMin(x, axis=0); y3 = ArgMax(x, axis=0, select_last_index=1)
    """
    check(text, grid(a=(1, 2, 23), n=(1, 3, 15, 16, 17, 211)), spiced, x=f"{dtype}[a, n]")


@pytest.mark.parametrize(
    ("dtype", "largest"), [("float32", 1), ("float64", 0), ("int8", 1), ("uint64", 0)]
)
def test_sorts_by_heap_and_by_radix(dtype, largest):
    lengths = [(1, 1), (7, 0), (7, 7), (64, 33), (65, 2), (65, 65), (1009, 31), (1009, 500)]
    sizes = [{"a": a, "n": n, "k": k} for a in (0, 5) for n, k in lengths]
    text = f"values, y = TopK(x, Shape(like), largest={largest})"
    check(
        text, [*sizes, {"a": 1, "n": 50_021, "k": 50}], spiced, x=f"{dtype}[a, n]", like="bool[k]"
    )


def test_a_sort_along_an_outer_axis():
    check("values, y = TopK(x, [3], axis=0)", grid(n=(3, 70, 200)), spiced, x="float32[n, 5]")


def test_nonzero():
    text = "y = NonZero(Greater(x, 2.0)); y1 = NonZero(x)"
    check(text, grid(a=(0, 1, 3), n=(1, 15, 16, 17, 1009)), x="float32[a, n]")


def test_suppression():
    text = """
        y = NonMaxSuppression(b, x, [1000], [0.3], [-0.5])
        y1 = NonMaxSuppression(b, x, [17], [0.0])
    """
    sizes = grid(a=(0, 2), c=(1, 3), n=(0, 1, 17, 401))
    check(text, sizes, spiced, b="float32[a, n, 4]", x="float32[a, c, n]")
