"""The commands, on a model that gives one name to sizes that differ."""

import numpy as np
import onnx
import pytest

from tests.models import model, noise


@pytest.fixture(autouse=True)
def saved(plait):
    text = "y = Relu(a + ReduceSum(b, [1]))"
    onnx.save(model(text, a="float32[n, w]", b="float32[n, w]"), "model.onnx")


def test_run(plait):
    np.savez("in.npz", a=(a := noise(4, 2)), b=(b := noise(4, 3)))
    plait("run model.onnx in.npz -o out.npz")
    expected = np.maximum(a + b.sum(1, keepdims=True), 0)
    np.testing.assert_allclose(np.load("out.npz")["y"], expected, atol=1e-5)


@pytest.mark.parametrize("command", ["compile", "explain", "verify"])
def test_only_what_the_operators_cannot_compute_is_refused(plait, command):
    plait(f"{command} model.onnx --shape a=4,2 --shape b=4,3", status=0)
    refused = plait.error(f"{command} model.onnx --shape a=4,2 --shape b=3,3")
    assert "cannot broadcast 4 with 3" in refused
