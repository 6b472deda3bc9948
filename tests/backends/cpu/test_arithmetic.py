"""Casts, logarithmic sums and integer products at awkward sizes, between guard pages."""

import numpy as np
import pytest

from tests.backends.cpu.guards import check, grid

pytestmark = pytest.mark.usefixtures("target")

SIZES = (0, 1, 2, 15, 17, 37)


@pytest.mark.parametrize("length", [1, 17, "n"])
def test_a_narrowing_store_of_one_element_writes_no_more(length):
    text = "y = Cast(x, to=INT8); y1 = Cast(x, to=UINT16); y2 = Cast(x, to=FLOAT16)"
    check(text, grid(n=SIZES) if length == "n" else [{}], x=f"int32[{length}]")


def test_lane_by_lane_functions():
    check("y = Atan(x); y1 = Mod(x, 0.3); y2 = Sin(x * 1e7)", grid(n=SIZES), x="float32[n]")


def test_log_softmax_and_products():
    text = "y = LogSoftmax(x); y1 = LogSoftmax(x, axis=0); y2 = ReduceProd(x, [1])"
    check(text, grid(m=(0, 1, 3), n=SIZES), x="float32[m, n]")


def test_integer_products_of_any_depth():
    sizes = grid(k=(0, 1, 256, 257, 600), n=(1, 17))
    check("y = MatMulInteger(a, b, Z)", sizes, a="uint8[3, k]", b="int8[k, n]", Z=np.uint8(255))
