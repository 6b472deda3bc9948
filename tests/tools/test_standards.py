"""The limits that `plait bench` sets on quantised and bf16 results."""

from pathlib import Path

import numpy as np
import pytest

from plait import BackendError
from plait.frontends import import_model
from plait.support.options import Options
from plait.tools.bench.engines import Job
from plait.tools.bench.standards import standard_for
from tests.models import model, noise
from tests.tflite_models import flattener

FLOAT = model("y = x @ W", x="float32[4, 64]", W=noise(64, 32))
QUANTISED = model(
    "y = DequantizeLinear(QuantizeLinear(x, 0.05, Z), 0.05, Z) @ W",
    x="float32[4, 64]",
    W=noise(64, 32),
    Z=np.uint8(128),
)


def judge(standard, expected, **found):
    outputs = {name: {"y": np.asarray(array)} for name, array in found.items()}
    return standard.errors(outputs, {"y": np.asarray(expected)})


def standard_of(content, name, peer, original=None, **options):
    job = Job(Path(name), {}, {}, Options(**options))
    return standard_for(job, import_model(content), (peer,), original)


@pytest.mark.parametrize(
    ("content", "choices", "peer", "factor"),
    [
        (QUANTISED, {"original": Path("f32.onnx")}, "onnxruntime", 1.5),
        (QUANTISED, {}, "onnxruntime", 2),
        (FLOAT, {"precision": "bf16"}, "openvino", 2),
    ],
    ids=["original", "quantised", "bf16"],
)
def test_a_peers_error_sets_the_limit(content, choices, peer, factor):
    standard = standard_of(content, "a.onnx", peer, **choices)
    assert standard.job.options.precision == "f32"
    errors = judge(standard, [100.0], plait=[99.99 + factor], **{peer: [101.0]})
    assert errors == pytest.approx({"plait": (factor - 0.01) / 100, peer: 0.01})
    for ours, theirs in [(100.01 + factor, 101.0), (101.0, np.nan), (0.0, 199.0)]:
        with pytest.raises(BackendError, match="disagree on output 'y'"):
            judge(standard, [100.0], plait=[ours], **{peer: [theirs]})


def test_a_quantised_output_may_be_two_steps_off():
    standard = standard_of(flattener((1, 2), np.uint8, (0.5, 200)), "a.tflite", "litert")
    expected, near, far = np.array([[200, 204], [198, 204], [197, 204]], np.uint8)
    assert judge(standard, expected, plait=near, litert=expected)["plait"] == 0.5
    with pytest.raises(BackendError, match="reference kernels disagree"):
        judge(standard, expected, plait=far, litert=expected)


def test_labels_are_equal_or_not():
    standard = standard_of(flattener((1, 4), np.int32), "a.tflite", "litert")
    errors = judge(standard, [1, 1, 1, 1], plait=[1, 1, 20, 20], litert=[1, 1, 1, 2])
    assert errors == {"plait": 0.5, "litert": 0.25}
