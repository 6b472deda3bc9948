import json
import sys

import numpy as np
import onnx
import pytest

from plait.tools.bench.worker import Worker
from tests.models import model, noise
from tests.tools.test_standards import FLOAT, QUANTISED


@pytest.fixture(autouse=True)
def quick(plait):
    inputs = dict.fromkeys(("ids", "unused"), "int64[batch, n]")
    source = model("y = Gather(E, ids) @ W", E=noise(11, 32), W=noise(32, 8), **inputs)
    onnx.save(onnx.shape_inference.infer_shapes(source), "model.onnx")


def test_all_engines_agree_in_f32_and_are_timed(plait):
    report = json.loads(plait("bench model.onnx --shape ids=2,5 --threads 1 --json").out)
    assert report["shapes"] == {"ids": [2, 5], "unused": [2, 5]}
    assert list(report["engines"]) == ["plait", "onnxruntime", "openvino"]
    for engine in report["engines"].values():
        assert engine["error"] < 1e-5
        assert len(engine["rounds_ms"]) == 3


def test_real_inputs_and_the_text_report(plait):
    np.savez("in.npz", ids=[[1, 2, 3]], unused=[[0, 0, 0]])
    report = plait("bench model.onnx --inputs in.npz --against onnxruntime").out
    assert "ids [1, 3]" in report
    assert "openvino" not in report


def test_a_wrong_result_has_no_speed(plait, monkeypatch):
    load = Worker.load

    def load_wrongly(worker, job):
        return {"y": load(worker, job)["y"] * (1.01 if worker.name == "plait" else 1)}

    monkeypatch.setattr(Worker, "load", load_wrongly)
    monkeypatch.delattr(Worker, "time")
    message = plait.error("bench model.onnx --against onnxruntime")
    assert "plait and onnxruntime disagree on output 'y'" in message


def test_a_missing_extra_names_its_remedy(plait, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert "pip install openvino" in plait.error("bench model.onnx --against openvino")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--against tensorrt", "no engine 'tensorrt'"),
        ("--shape ids=1x4", "expected a shape like"),
        ("--shape x=1,4", "no input 'x'"),
        ("--shape ids=4", "of rank 2"),
        ("--shape ids=1,4 --inputs in.npz", "cannot be used with --shape"),
        ("--backends quantum", "no backend 'quantum'"),
    ],
)
def test_refusals(plait, flags, message):
    assert message in plait.error(f"bench model.onnx {flags}")


@pytest.fixture
def bench(plait):
    onnx.save(onnx.shape_inference.infer_shapes(FLOAT), "float.onnx")
    onnx.save(onnx.shape_inference.infer_shapes(QUANTISED), "quantised.onnx")
    return lambda line: json.loads(plait(f"bench {line} --against onnxruntime --json").out)


def test_errors_are_against_the_original(bench):
    report = bench("quantised.onnx --original float.onnx")
    assert all(0.005 < row["error"] < 0.03 for row in report["engines"].values())


@pytest.mark.filterwarnings("ignore:.*bf16")
def test_a_yardstick_that_was_not_named_is_not_timed(bench):
    report = bench("float.onnx --precision bf16")
    assert list(report["engines"]) == ["plait", "onnxruntime"]
    assert report["reference"] == "onnxruntime in f32"
