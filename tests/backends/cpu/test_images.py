"""Resampling, transposed convolution and the rarer windows at awkward sizes, on every target."""

import numpy as np
import pytest

from tests.backends.cpu.guards import check, grid
from tests.models import noise

pytestmark = pytest.mark.usefixtures("target")
SIZES = [{"n": n, "h": h, "w": w} for n, h, w in [(0, 2, 2), (1, 1, 1), (2, 3, 17), (1, 7, 2)]]


@pytest.mark.parametrize("mode", ["'nearest'", "'linear'", "'cubic', antialias=1"])
def test_resize_in_both_layouts_with_an_epilogue(mode):
    resize = f"None, [1.0, 1, 0.7, 2.5], mode={mode}"
    check(
        f"y = Relu(Resize(x, {resize}) + B); "
        f"y1 = Conv(Resize(Conv(x, W), {resize}) * 2.0, V, pads=[1, 1, 1, 1])",
        SIZES,
        x="float32[n, 3, h, w]",
        B=noise(3, 1, 1),
        W=noise(17, 3, 1, 1),
        V=noise(2, 17, 2, 2),
    )


def test_resize_to_sizes_from_data():
    sizes = iter([[1, 1], [0, 3], [5, 300], [19, 2]])
    check(
        "y = Resize(x, None, None, s, axes=[2, 3])",
        SIZES,
        lambda _: {"s": np.array(next(sizes))},
        x="int16[n, 2, h, w]",
        s="int64[2]",
    )


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_wild_coordinates_stay_inside_the_image(padding):
    wild = np.float32([np.nan, np.inf, -np.inf, 3e38, -1e20, 0]).reshape(1, 1, 6, 1)
    points = np.concatenate([wild, np.zeros_like(wild)], -1)
    check(
        f"y = GridSample(x, g, padding_mode='{padding}')",
        feeds=lambda _: {"g": points},
        x="float32[1, 17, 3, 3]",
        g="float32[1, 1, 6, 2]",
    )


@pytest.mark.parametrize(
    ("filters", "attributes"),
    [
        ((5, 17, 3, 2), "strides=[2, 3], pads=[1, 0, 1, 0], output_padding=[1, 0]"),
        ((5, 1, 4, 2), "strides=[2, 2], pads=[1, 0, 2, 1]"),
        ((5, 1, 3, 3), "strides=[2, 1], dilations=[2, 3], group=5"),
    ],
)
def test_transposed_convolution_with_an_epilogue(filters, attributes):
    check(
        f"y = Relu(ConvTranspose(x, W, {attributes}) + 0.5)",
        SIZES,
        x="float32[n, 5, h, w]",
        W=noise(*filters),
    )


def test_pools_over_three_axes():
    window = "kernel_shape=[3, 2, 2], strides=[2, 1, 2], pads=[1, 1, 0, 1, 0, 1]"
    check(
        f"y = MaxPool(x, {window}); y1 = AveragePool(x, {window}) + 1.0",
        SIZES,
        x="float32[n, 17, h, 3, w]",
    )


def test_long_filters_on_one_channel():
    check(
        "y = Conv(x, W, strides=[128], pads=[64, 0])",
        grid(n=[1, 3], t=[192, 577, 2001]),
        x="float32[n, 1, t]",
        W=noise(258, 1, 256),
    )


def test_depthwise_convolution_with_a_channel_multiplier():
    check(
        "y = Conv(x, W, group=17, pads=[1, 1, 1, 1], strides=[1, 2])",
        SIZES,
        x="float32[n, 17, h, w]",
        W=noise(51, 1, 3, 3),
    )
