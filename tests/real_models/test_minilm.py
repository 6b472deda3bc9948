"""MiniLM, from the hub."""

import pytest

import plait
from benchmarks import inputs, zoo
from plait.tools.bench.agreement import relative_error
from tests.models import run_onnxruntime


@pytest.fixture(scope="module")
def path():
    return zoo.model_path("minilm")


def test_it_runs_across_three_backends(path):
    feeds = inputs.text(3, 24, [24, 9, 17])
    model = plait.load(path, pin={"Softmax": "onnxruntime", "Erf": "openvino"}, strict=True)
    assert relative_error(model(**feeds), *run_onnxruntime(path, feeds)) < 1e-5
    explanation = model.explain(feeds)
    for op_type, backend in ("Softmax", "onnxruntime"), ("Erf", "openvino"), ("MatMul", "cpu"):
        homes = [home for name, home in explanation.placement.items() if name.endswith(op_type)]
        assert len(homes) >= 6 and set(homes) == {backend}
        assert backend in str(explanation)
