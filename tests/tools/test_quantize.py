"""The arithmetic of `plait quantize`."""

import numpy as np
import pytest
from onnx import helper

from plait.backends.cpu.lowering.byte_pairs import LIMIT
from plait.support import real_onnxruntime
from plait.tools.quantize.layers import layers_of
from plait.tools.quantize.network import Network
from plait.tools.quantize.quality import Judge
from plait.tools.quantize.ranges import Grid, Histogram
from plait.tools.quantize.rounding import round_weights
from plait.tools.quantize.samples import split
from tests.models import model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f4")


def conv(weights, **attributes):
    node = helper.make_node("Conv", ["x", "W"], ["y"], **attributes)
    return layers_of(Network(model("y = Relu(x)", x="float32[1]"), [node], {"W": weights}))[0]


@pytest.mark.parametrize(
    "attributes",
    [
        {"group": 2, "strides": [2, 1], "pads": [1, 0, 2, 1]},
        {"dilations": [2, 1]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 3]},
    ],
)
def test_a_convolution_is_its_rows_times_its_matrices(attributes):
    x, weights = normal(2, 6, 8, 7), normal(4, 6 // attributes.get("group", 1), 3, 2)
    settings = ", ".join(f"{name}={value!r}" for name, value in attributes.items())
    proto = model(f"y = Conv(x, W, {settings})", x="float32[2, 6, 8, 7]", W=weights)
    (y,) = real_onnxruntime.load().InferenceSession(proto.SerializeToString()).run(None, {"x": x})
    layer = conv(weights, **attributes)
    found = layer.matrices() @ layer.rows(x, 1000, np.random.default_rng(0)).swapaxes(1, 2)
    expected = y.swapaxes(0, 1).reshape(4, -1)
    np.testing.assert_allclose(np.sort(found.reshape(4, -1)), np.sort(expected), atol=1e-4)


@pytest.mark.parametrize("channels", [3, 16])
def test_rounding_beats_the_nearest_level_and_never_saturates(channels):
    layer, depth = conv(normal(32, channels, 3, 3)), 9 * channels
    rows = normal(1, 4000, 5, seed=1) @ normal(5, depth, seed=2) + 0.1 * normal(4000, depth) + 1
    rounded = round_weights(layer, rows[:, :2000], Grid(0.1, 128, 1e-3))
    levels, weights = conv(rounded.levels.astype("f4")).matrices()[0], layer.matrices()[0]
    scales, unseen = rounded.scales[:, None], rows[0, 2000:]
    error = unseen @ (levels * scales - weights).T + rounded.correction
    nearest = unseen @ (np.rint(weights / scales) * scales - weights).T
    assert np.linalg.norm(error) < 0.6 * np.linalg.norm(nearest)
    for side in np.maximum(levels, 0), np.maximum(-levels, 0):
        pairs = side[:, 1:] + side[:, :-1]
        sums = side.reshape(32, -1, 2, 2, 2).sum((2, 4)) if channels == 16 else pairs
        assert sums.max() <= LIMIT


def test_a_range_gives_up_a_rare_tail():
    histogram, x = Histogram(), np.maximum(normal(4_000_000), 0)
    x[0] = 9
    histogram.add(x)
    grid = histogram.grid()
    assert grid.zero == 0 and 4 < 255 * grid.scale < 9


def test_no_sample_serves_twice():
    for count in 24, 25, 1000:
        assert sorted(number for part in split(count) for number in part) == list(range(count))


def test_labels_and_divergence():
    expected = normal(200, 5)
    found = expected + 0.3 * normal(200, 5, seed=1)
    (quality,) = Judge({"y": "softmax"}, None)(*([{"y": x} for x in y] for y in (found, expected)))
    p, q = (np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (expected, found))
    assert quality.loss == pytest.approx(np.mean(p.argmax(1) != q.argmax(1)))
    assert quality.kl_divergence == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-4)


def test_single_scores_are_not_judged_by_their_sign():
    expected = 10 + normal(50, 1)
    (quality,) = Judge({}, None)(*([{"y": x} for x in y] for y in (expected[::-1], expected)))
    assert quality.measure == "correlation" and not quality.holds


@pytest.mark.parametrize("judge", [Judge({}, None, rows=4), Judge({"y": "sigmoid"}, None)])
def test_scores_of_a_fixed_batch_and_of_a_lone_class(judge):
    expected = 30 + normal(50, 4, 1)
    found = expected + 0.3 * normal(50, 4, 1, seed=1)
    (quality,) = judge(*([{"y": x} for x in y] for y in (found, expected)))
    assert quality.measure == "correlation" and not quality.holds
    assert quality.loss == pytest.approx(
        np.mean((found - expected) ** 2) / 2 / expected.var(), 1e-3
    )
