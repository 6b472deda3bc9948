import unittest
from types import SimpleNamespace

import numpy as np
import onnx.backend.test
import pytest
from onnx.helper import make_node

from plait import BackendError, InputError, UnsupportedError, onnx_backend
from tests.models import assert_agree, model, noise

A, B = noise(2, 3), noise(2, 3, seed=1)
SOURCE = model("y = a - b\ny2 = Neg(a)", a="float32[n, 3]", b="float32[n, 3]")


@pytest.mark.parametrize("inputs", [[A, B], (A, B), {"b": B, "a": A}])
def test_results_have_positions_and_names(inputs):
    results = onnx_backend.run_model(SOURCE, inputs)
    assert_agree(results, [A - B, -A])
    assert results["y2"] is results[1]


def test_one_array_is_one_input():
    assert_agree(onnx_backend.prepare(model("y = Neg(x)", x="float32[2, 3]")).run(A), [-A])


@pytest.mark.parametrize(("inputs", "message"), [([A], "'b' is missing"), ([A] * 3, "3 inputs")])
def test_a_wrong_number_of_inputs(inputs, message):
    with pytest.raises(InputError, match=message):
        onnx_backend.run_model(SOURCE, inputs)


def test_devices_and_compatibility():
    assert onnx_backend.is_compatible(SOURCE, "CPU:0")
    assert not onnx_backend.is_compatible(SOURCE, "CUDA")
    assert not onnx_backend.is_compatible(model("y = Unheard(x)", x="float32[1]"))
    with pytest.raises(BackendError, match="no device 'CUDA'"):
        onnx_backend.prepare(SOURCE, "CUDA")


def test_options_reach_load():
    with pytest.raises(UnsupportedError, match="strict"):
        onnx_backend.prepare(model("y = Det(x)", x="float32[1, 1]"), strict=True)


@pytest.mark.parametrize(
    ("node", "inputs", "expected"),
    [
        (make_node("Clip", ["x", "", "high"], ["y"]), [A, np.float32(0)], np.minimum(A, 0)),
        (make_node("Mul", ["x", "x"], ["y"]), [A, A], A * A),
        (make_node("Reshape", ["x", "to"], ["y"]), [A, np.array([-1])], A.ravel()),
        (make_node("ConcatFromSequence", ["s"], ["y"], axis=0), [[A, B]], np.vstack([A, B])),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_run_node(node, inputs, expected):
    assert_agree(onnx_backend.run_node(node, inputs), [expected])


def test_run_node_at_an_older_opset():
    node = make_node("Unsqueeze", ["x"], ["y"], axes=[0])
    assert_agree(onnx_backend.run_node(node, [A], opset_version=11), [A[None]])


def test_onnx_s_own_runner_drives_it(monkeypatch):
    case = SimpleNamespace(
        name="test_ours", model=SOURCE, model_dir=None, url=None, kind="node", rtol=1e-3, atol=0
    )
    case.model_name, case.data_sets = case.name, [([A, B], [A - B, -A])]
    runner = "onnx.backend.test.runner"
    monkeypatch.setattr(f"{runner}.load_model_tests", lambda kind: [case] * (kind == "node"))
    result = unittest.TestResult()
    onnx.backend.test.BackendTest(onnx_backend).test_suite.run(result)
    assert (result.errors, result.failures) == ([], [])
    assert result.testsRun - len(result.skipped) == 1
