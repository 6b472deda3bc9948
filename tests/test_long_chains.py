"""Formulas for sizes stay small, however many layers they pass through."""

import pytest

import plait
from tests.models import assert_agree, model, noise, run_onnxruntime


@pytest.mark.parametrize(
    "layer",
    [
        "Relu(Slice({}, [1], [-1], [2]))",
        "Slice({}, [-300], [400], [2])",
        "Conv({}, W, strides=[2], auto_pad='SAME_UPPER')",
        "MaxPool({}, kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1)",
    ],
)
def test_forty_layers(layer):
    lines = [f"u{i + 1} = {layer.format(f'u{i}')}" for i in range(40)]
    source = model("; ".join([*lines, "y = Neg(u40)"]), u0="float32[1, 1, n]", W=noise(1, 1, 3))
    loaded, feeds = plait.load(source, backends=["reference"]), {"u0": noise(1, 1, 200)}
    assert len(str(loaded.outputs[0].shape)) < 500
    assert_agree(loaded.run(feeds).values(), run_onnxruntime(source, feeds))
