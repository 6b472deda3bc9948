"""Convolution and pooling."""

import numpy as np

from tests.cases.arithmetic import STATISTICS
from tests.cases.table import case, f32
from tests.models import noise

# Convolution and pooling.
WINDOWS = [
    "strides=[1, 1]",
    "pads=[1, 1, 1, 1]",
    "pads=[0, 1, 2, 0], strides=[2, 3]",
    "pads=[2, 1, 0, 1], dilations=[2, 3]",
    "auto_pad='VALID', strides=[2, 2]",
    "auto_pad='SAME_UPPER', strides=[2, 2]",
    "auto_pad='SAME_LOWER', strides=[2, 2]",
]
for window in WINDOWS:
    case(f"y = Conv(x, W, B, {window})", x=(2, 3, 8, 9), W=(19, 3, 3, 2), B=(19,))
    case(f"y = Conv(x, W, group=19, {window})", x=(2, 19, 8, 9), W=(19, 1, 3, 2))
    for extra in ("", ", ceil_mode=1"):
        pool = f"(x, kernel_shape=[3, 2], {window}{extra}"
        text = f"y = MaxPool{pool}); y1 = AveragePool{pool})"
        case(f"{text}; y2 = AveragePool{pool}, count_include_pad=1)", x=(2, 5, 8, 9))
case("y = Conv(x, W, group=2)", x=(1, 6, 5, 5), W=(4, 3, 3, 3))
case("y = Conv(x, W, group=3)", x=(1, 3, 5, 5), W=(6, 1, 3, 3))
case(
    "y = Conv(x, W); y1 = Conv(x, W, strides=[2, 2], pads=[1, 0, 0, 3])",
    x=(2, 19, 5, 3),
    W=(7, 19, 1, 1),
)
case("y = Conv(x, w, b, kernel_shape=[3, 3])", x=(1, 2, 5, 5), w=(4, 2, 3, 3), b=(4,))
case("y = Conv(x, W, pads=[2, 1], strides=[2])", x=(2, 3, 11), W=(4, 3, 3))
case("y = Conv(x, W, pads=[1, 0, 1, 0, 1, 1])", x=(1, 2, 4, 3, 5), W=(3, 2, 2, 3, 2))
case("y = Conv(x, W, pads=[2, 2, 2, 2])", x=(1, 2, 1, 1), W=(3, 2, 5, 5))
case("y = MaxPool(Conv(x, W), kernel_shape=[2, 2])", x=(0, 2, 5, 5), W=(3, 2, 3, 3))
case("y = Conv(Pad(x, [0, 0, 1, 0, 0, 0, 2, 1]), W)", x=(1, 2, 5, 5), W=(3, 2, 3, 3))
case(
    "y = Relu(BatchNormalization(Conv(x, W, B), S, B, M, V)) + x",
    x=(2, 6, 3, 3),
    W=(6, 6, 1, 1),
    **STATISTICS,
)
case("y = MaxPool(x, kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)", x=(1, 2, 5))
case("y = AveragePool(x, kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1)", x=(1, 2, 2))
case(
    "y = MaxPool(x, kernel_shape=[2, 2, 2]); y1 = AveragePool(x, kernel_shape=[2, 1, 2])",
    x=(1, 2, 3, 4, 5),
)
case(
    "y = MaxPool(x, kernel_shape=[2, 2], pads=[1, 1, 1, 1], storage_order=0)",
    x=noise(1, 2, 4, 5, dtype="int8"),
)
case(
    "y = MaxPool(x, kernel_shape=[2], strides=[2])",
    x=f32([[np.nan, 1, 1, np.nan, -np.inf, -np.inf]]),
    expect=lambda x: f32([[np.nan, np.nan, -np.inf]]),
)
case(
    "y = AveragePool(x, kernel_shape=[2, 3, 2], strides=[2, 2, 3], dilations=[2, 1, 2], "
    "pads=[1, 0, 1, 0, 1, 0], ceil_mode=1, count_include_pad=1)",
    x=(1, 2, 7, 5, 6),
)
for p in (1, 2, 3):
    window = "kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 1]"
    case(f"y = LpPool(x, p={p}, {window}); y1 = GlobalLpPool(x, p={p})", x=(2, 3, 6, 5))
for order in (0, 1):
    window = "kernel_shape=[3, 2], pads=[1, 1, 0, 1], dilations=[1, 2], strides=[2, 1], ceil_mode=1"
    ties = -abs(noise(2, 3, 5, 4)).round()
    case(f"y, y1 = MaxPool(x, {window}, storage_order={order})", x=ties)
case(
    "y, y1 = MaxPool(x, kernel_shape=[17, 16], pads=[1, 0, 0, 1])",
    x=-abs(noise(2, 2, 18, 17)).round(),
)
HALVES = "kernel_shape=[2, 2], strides=[2, 2]"
case(f"t, i = MaxPool(x, {HALVES}); y = MaxUnpool(t, i, {HALVES})", x=(2, 3, 4, 6))
case(f"t, i = MaxPool(x, {HALVES}); y = MaxUnpool(t, i, Shape(x), {HALVES})", x=(2, 3, 5, 7))

# Transposed convolution.
for window in (
    "strides=[2, 3], pads=[0, 1, 2, 0], output_padding=[1, 2]",
    "strides=[2, 4], dilations=[3, 2]",
    "strides=[2, 2], auto_pad='SAME_UPPER'",
    "strides=[2, 2], auto_pad='SAME_LOWER'",
    "strides=[3, 2], output_shape=[13, 9]",
):
    case(f"y = ConvTranspose(x, W, B, {window})", x=(2, 3, 4, 5), W=(3, 9, 3, 2), B=(9,))
case("y = ConvTranspose(x, W, strides=[2], pads=[1, 2], group=2)", x=(2, 4, 5), W=(4, 1, 4))
case("y = ConvTranspose(x, W, strides=[2, 2], group=3)", x=(1, 3, 3, 4), W=(3, 1, 3, 4))
case(
    "y = ConvTranspose(x, w, kernel_shape=[2, 1, 3], strides=[2, 1, 2], group=2)",
    x=(1, 4, 2, 3, 2),
    w=(4, 3, 2, 1, 3),
)
case(
    "y = Col2Im(x, s, [2, 3], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1])",
    x=(2, 12, 9),
    s=[5, 6],
)
