"""Products that are summed in 16 bits stay exact, whatever the weights and the inputs."""

import numpy as np
import pytest

from tests.backends.cpu.inspection import schedule
from tests.backends.cpu.test_int8 import assert_gives, convolved
from tests.backends.cpu.variants import RUNNABLE, compiling_for

pytestmark = pytest.mark.skipif("avx2" not in RUNNABLE, reason="only x86 sums in 16 bits")


def trained(deviation, *shape):
    """Mostly small, with runs of both extremes."""
    random = np.random.default_rng(0)
    weights = random.normal(0, deviation, shape).clip(-128, 127).astype(np.int8)
    for start, extreme in zip(random.integers(0, weights.size, 4), [127, -128] * 2, strict=True):
        weights.reshape(-1)[start : start + 9] = extreme
    return weights


def worst_inputs(*shape):
    return np.random.default_rng(1).choice(np.uint8([0, 255, 255]), shape)


@pytest.mark.parametrize("variant", ["avx2", pytest.param("avx512", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("deviation", "depth", "span"),
    [(8, 256, 2), (8, 260, 1), (8, 9000, 2), (30, 256, 1), (8, 99, 1), (99, 35, 0)],
)
def test_matrix_products(variant, deviation, depth, span):
    x, w = worst_inputs(7, depth), trained(deviation, 37, depth).T
    with compiling_for(variant):
        assert_gives(x.astype(int) @ w, "y = MatMulInteger(x, W)", {"x": x}, W=w)
        (step,) = schedule("y = MatMulInteger(x, W)", x=f"uint8[n, {depth}]", W=w).steps
    assert dict(step.routine.settings)["span"] == span


@pytest.mark.parametrize(("channels", "group", "width"), [(32, 1, 9), (48, 2, 30), (3, 1, 30)])
def test_convolutions(channels, group, width):
    x, w = worst_inputs(2, channels, 5, width), trained(8, 40, channels // group, 3, 3)
    text = f"y = ConvInteger(x, W, group={group}, pads=[1, 1, 1, 1])"
    with compiling_for("avx2"):
        assert_gives(convolved(x.astype(int), w, pads=(1,) * 4, group=group), text, {"x": x}, W=w)
