"""The kernels that gather, scatter and sum along an axis, between guard pages."""

import numpy as np
import pytest

import plait
from tests.backends.cpu.guards import check, grid, load_guarded, run_guarded
from tests.backends.cpu.inspection import kernels
from tests.models import model, noise

SIZES = grid(a=(0, 1, 3), n=(1, 17), w=(1, 15, 67), m=(0, 1, 40))
X = "float32[a, n, w]"


def within(axis):
    """Feeds whose indices lie along that axis of x, from either end."""

    def feeds(inputs):
        size = inputs["x"].shape[axis]
        return {"i": inputs["i"] % (2 * size) - size}

    return feeds


def test_gathers():
    text = "y = GatherElements(x, i, axis=1); y1 = Gather(Transpose(x), i, axis=1)"
    check(text, SIZES, within(1), x=X, i="int32[a, m, w]")


def test_scatters_of_elements_apply_repeats_in_order():
    text = """
        y = ScatterElements(x, i, u, axis=1)
        y1 = ScatterElements(x, i, u, axis=1, reduction='add')
    """
    check(text, SIZES, within(1), x=X, i="int64[a, m, w]", u="float32[a, m, w]")


def test_scatters_of_rows_apply_repeats_in_order():
    text = """
        t = Transpose(x, perm=[1, 0, 2])
        y = ScatterND(t, i, u)
        y1 = Neg(ScatterND(t, i, u, reduction='max'))
    """
    sizes = grid(a=(1, 3), n=(1, 17), w=(1, 15, 2049), m=(0, 1, 40))
    check(text, sizes, within(1), x=X, i="int64[m, 1]", u="float32[m, a, w]")


def test_running_totals():
    text = "y = CumSum(x, 1, reverse=1); y1 = CumSum(x, 2, exclusive=1)"
    check(text, grid(a=(0, 3), n=(0, 1, 5), w=(1, 15, 16, 67)), x=X)


@pytest.mark.parametrize(
    "text",
    ["y = GatherElements(x, i)", "y = ScatterElements(x, i, u)", "y = ScatterND(x, i, u)"],
)
def test_an_index_out_of_range_is_an_error(text):
    loaded = load_guarded(model(text, x="float32[3, 1]", i="int64[1, 1]", u="float32[1, 1]"))
    for index in (3, -4, 2**63 - 1, -(2**63)):
        feeds = {"x": noise(3, 1), "i": np.array([[index]]), "u": noise(1, 1)}
        with pytest.raises(plait.InputError, match=f"node 'y'.*index {index} is out of range"):
            run_guarded(loaded, feeds, at_end=True)


def test_an_image_stays_channels_last_when_it_is_gathered():
    text = (
        "y = GlobalAveragePool(Conv(Pad(Conv(x, W), [0, 0, 1, 1, 0, 0, 1, 1], mode='reflect'), W))"
    )
    tensors = {"x": "float32[1, 16, 9, 9]", "W": noise(16, 16, 3, 3)}
    found = kernels(text, **tensors)
    assert found[found.index("gemm") :][:4] == ["gemm", "gather", "gather", "gemm"]
    check(text, **tensors)


def test_a_gather_writes_into_the_padding_of_a_convolution():
    text = "y = Conv(Gather(Conv(x, W), [2, 0, -1], axis=2), W, pads=[1, 1, 1, 1])"
    check(text, grid(n=(0, 2), w=(3, 8)), x="float32[n, 16, 7, w]", W=noise(16, 16, 3, 3))
