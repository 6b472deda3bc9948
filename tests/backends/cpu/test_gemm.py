"""Matrix products and convolutions at awkward sizes, on every target."""

from dataclasses import replace

import numpy as np
import pytest

import plait
from tests.backends.cpu.guards import check, grid
from tests.models import model, noise

pytestmark = pytest.mark.usefixtures("target")


@pytest.mark.parametrize(
    ("depth", "columns"), [(0, 5), (1, 1), (3, 15), (7, 17), (16, 48), (33, 65), (19, 131)]
)
def test_weights_with_any_number_of_rows(depth, columns):
    check(
        "y = Relu(x @ W + B + r)",
        grid(m=[0, 1, 2, 3, 5, 6, 7, 11, 12, 13, 23, 211]),
        x=f"float32[m, {depth}]",
        r=f"float32[m, {columns}]",
        W=noise(depth, columns),
        B=noise(columns),
    )


@pytest.mark.parametrize("rows", [1, 5, 6, 13, 97])
def test_fixed_number_of_rows(rows):
    check("y = x @ W", x=f"float32[{rows}, 37]", W=noise(37, 70))


def test_depth_past_the_cache_with_a_long_epilogue_in_place():
    check(
        "t = Neg(r @ V); y = Gelu(x @ W) + t",
        grid(m=[1, 7, 301]),
        x="float32[m, 9001]",
        r="float32[m, 3]",
        V=noise(3, 150),
        W=noise(9001, 150) / 90,
    )


def test_two_inputs_with_every_size_symbolic():
    sizes = grid(b=[2], c=[1, 2], m=[1, 13], k=[0, 1, 17], n=[0, 1, 16, 63, 64, 129])
    sizes.append({"b": 1, "c": 3, "m": 9, "k": 5003, "n": 70})
    check("y = a @ w", sizes, a="float32[b, m, k]", w="float32[c, k, n]")


def test_transposed_and_broadcast_operands():
    check(
        "y = Transpose(a, perm=[1, 0, 3, 2]) @ Transpose(w, perm=[0, 2, 1]) * s",
        grid(m=[1, 19]),
        a="float32[1, 2, 21, m]",
        w="float32[3, 35, 21]",
        s="float32[m, 1]",
    )


def test_a_result_never_overwrites_the_matrix_that_it_is_made_from():
    check("t = Softmax(x); y = Softmax(t @ W + t)", x="float32[50, 160]", W=noise(160, 160))


CONVOLUTIONS = {
    "pointwise": (24, 40, (1, 1), ""),
    "strided pointwise": (17, 16, (1, 1), "strides=[2, 2]"),
    "direct": (19, 33, (3, 3), "pads=[1, 1, 1, 1]"),
    "deep": (700, 64, (3, 3), "pads=[1, 1, 1, 1], strides=[2, 2]"),
    "stem": (3, 32, (7, 7), "pads=[3, 3, 3, 3], strides=[2, 2]"),
    "one channel": (1, 1, (2, 3), "pads=[0, 2, 1, 0]"),
    "patches": (3, 48, (4, 4), "strides=[4, 4]"),
    "dilated": (9, 7, (3, 2), "pads=[2, 1, 2, 3], dilations=[2, 3]"),
    "same": (8, 8, (3, 3), "auto_pad='SAME_UPPER', strides=[2, 2]"),
    "grouped": (12, 18, (3, 3), "pads=[1, 1, 1, 1], group=3"),
    "multiplied depthwise": (5, 10, (3, 3), "pads=[1, 1, 1, 1], group=5"),
    "depthwise": (35, 35, (3, 3), "pads=[1, 1, 1, 1], group=35"),
    "strided depthwise": (16, 16, (3, 3), "pads=[0, 0, 1, 1], strides=[2, 2], group=16"),
    "dilated depthwise": (3, 3, (5, 5), "pads=[6, 9, 5, 7], dilations=[2, 3], group=3"),
    "same depthwise": (7, 7, (4, 4), "auto_pad='SAME_LOWER', strides=[3, 3], group=7"),
}


@pytest.mark.parametrize("space", ["h, w", "9, 15"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, space):
    channels, outputs, window, attributes = CONVOLUTIONS[name]
    groups = int(attributes.partition("group=")[2] or 1)
    check(
        f"y = Relu(Conv(x, W, B, {attributes}))",
        grid(n=[0, 2], h=[4, 9], w=[4, 5, 19] if "w" in space else [0]),
        x=f"float32[n, {channels}, {space}]",
        W=noise(outputs, channels // groups, *window),
        B=noise(outputs),
    )


@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize("rank", [1, 3])
def test_convolution_over_other_numbers_of_axes(rank, groups):
    check(
        f"y = Conv(x, W, pads={[1] * 2 * rank}, group={groups})",
        grid(w=[1, 11]),
        x=f"float32[2, 6, {'4, ' * (rank - 1)}w]",
        W=noise(6, 6 // groups, *[3] * rank),
    )


def test_filters_and_channels_known_only_at_the_call():
    check(
        "y = Conv(x, w, pads=[1, 1, 1, 1])",
        grid(c=[1, 10], m=[3, 70]),
        x="float32[1, c, 5, 6]",
        w="float32[m, c, 3, 3]",
    )


def test_an_infinite_depthwise_weight_meets_the_padding():
    filters = noise(4, 1, 3, 3)
    filters[1, 0, 0, 0] = np.inf
    check("y = Conv(x, W, pads=[1, 1, 1, 1], group=4)", x="float32[1, 4, 3, 3]", W=filters)


def test_residual_blocks():
    check(
        """
        a = Relu(Conv(x, A))
        b = Relu(Conv(Relu(Conv(a, B)), C, pads=[1, 1, 1, 1]))
        c = Relu(Conv(b, D) + a)
        d = MaxPool(c, kernel_shape=[3, 3], pads=[1, 1, 1, 1])
        y = Conv(Concat(c, d, axis=1), E, pads=[1, 0, 0, 2])
        """,
        grid(n=[1, 2], h=[1, 12], w=[1, 7]),
        x="float32[n, 3, h, w]",
        A=noise(40, 3, 1, 1),
        B=noise(10, 40, 1, 1),
        C=noise(10, 10, 3, 3),
        D=noise(40, 10, 1, 1),
        E=noise(5, 80, 2, 3),
    )


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_results_that_are_written_into_a_concatenation(axis):
    check(
        f"""
        c = Conv(x, A)
        inner = Concat(Relu(Conv(c, B, pads=[1, 1, 1, 1])), Neg(z), axis={axis})
        parts = Concat(MaxPool(c, kernel_shape=[1, 1]), inner, z @ M, c, axis={axis})
        y1 = Conv(Slice(parts, [0], [17], [1]), B, pads=[1, 1, 1, 1])
        y2 = Concat(LayerNormalization(z, [2.0]), Tanh(c), Conv(x + 1.0, A), axis={axis})
        """,
        grid(n=[0, 2], h=[1, 6]),
        x="float32[n, 3, h, 5]",
        z="float32[n, 17, h, 5]",
        A=noise(17, 3, 1, 1),
        B=noise(17, 17, 3, 3),
        M=noise(5, 5),
    )


@pytest.mark.parametrize(("groups", "filters"), [(1, 8), (1, 24), (1, 70), (3, 24), (3, 51)])
@pytest.mark.parametrize("width", [7, 29, "w"])
def test_shallow_convolutions_line_by_line(groups, filters, width):
    check(
        f"y = Relu(Conv(x, W, B, pads=[1, 1, 1, 1], strides=[2, 1], group={groups}))",
        grid(n=[1, 2], h=[1, 5], w=[1, 31]),
        x=f"float32[n, 6, h, {width}]",
        W=noise(filters, 6 // groups, 3, 3),
        B=noise(filters),
    )


@pytest.mark.parametrize("channels", [5, 24, 40])
def test_half_vectors_through_a_whole_block(target, monkeypatch, channels):
    halving = replace(target, splits_vectors=target.lanes == 16)
    monkeypatch.setattr("plait.backends.cpu.chosen_target", lambda: halving)
    check(
        f"""
        a = Conv(x, W, pads=[1, 1, 1, 1])
        b = Sigmoid(Conv(a, D, pads=[1, 1, 1, 1], group={channels}))
        c = Resize(MaxPool(b, kernel_shape=[1, 1]), None, [1.0, 1.0, 2.0, 2.0])
        y = Concat(c * GlobalAveragePool(c), Conv(r, V), axis=1)
        """,
        [{"h": 9, "w": 17, "y": 18, "z": 34}],
        x="float32[1, 16, h, w]",
        r="float32[1, 16, y, z]",
        W=noise(channels, 16, 3, 3),
        D=noise(channels, 1, 3, 3) / 30,
        V=noise(channels, 16, 1, 1),
    )


@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (37, 3), (16, 32)])
def test_few_columns_in_float64(depth, columns):
    text = "y = Relu(x @ W + B); y1 = Transpose(t) @ W"
    weights = {"W": noise(depth, columns, dtype="float64"), "B": noise(columns, dtype="float64")}
    inputs = {"x": f"float64[2, n, {depth}]", "t": f"float64[{depth}, n]"}
    check(text, grid(n=(0, 1, 501)), **inputs, **weights)
    x = 1 + noise(2, 3, depth, dtype="float64") * 1e-9
    found = plait.load(model("y = x @ W", x=inputs["x"], W=weights["W"]), strict=True)(x)
    np.testing.assert_allclose(found, x @ weights["W"], rtol=0, atol=1e-13)
