"""The commands on TFLite files."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from plait.support.real_litert import LITERT
from tests.tflite_models import FIRST, counter, flattener, unary

PIXELS = np.array([[[0, 1, 127]], [[128, 200, 255]]], np.uint8)
FLAT = PIXELS.ravel().astype(int)
RUN = "run model.tflite a.png -o out.npz"


@pytest.fixture(autouse=True)
def files(plait):
    Image.fromarray(PIXELS).save("a.png")
    Path("labels.txt").write_text("\n".join("abcdef"))


def save(content):
    Path("model.tflite").write_bytes(content)


def save_image_model(dtype, quantised):
    save(flattener((1, *PIXELS.shape), dtype, quantised))


@pytest.mark.parametrize(
    ("dtype", "quantised", "flags", "expected"),
    [
        (np.uint8, None, "", FLAT),
        (np.uint8, (1 / 128, 128), "", FLAT),
        (np.int8, (1 / 255, -128), "", FLAT - 128),
        (np.int8, (2 / 255, -1), "--resize 2x1", FLAT - 128),
        (np.int8, (0.02, -14), "--mean 0.4 --std 0.2", [-114, -113, 11, 11, 82, 127]),
        (np.float32, None, "--rescale 1", FLAT),
    ],
)
def test_pixels_become_what_the_input_holds(plait, dtype, quantised, flags, expected):
    save_image_model(dtype, quantised)
    plait(f"{RUN} {flags}")
    np.testing.assert_array_equal(np.load("out.npz")["y"], [expected])


def test_raw_pixels_are_resized_to_the_model(plait):
    save_image_model(np.uint8, None)
    Image.new("RGB", (30, 20), (7, 8, 9)).save("a.png")
    plait(RUN)
    assert np.load("out.npz")["y"].tolist() == [[7, 8, 9] * 2]


@pytest.mark.parametrize(
    ("quantised", "flags", "message"),
    [
        ((0.02, 114), "--resize 2x1", "--mean and --std"),
        (None, "--mean 0", "prepared pixels run from 0 to 1"),
        ((1 / 128, 128), "--rescale 1", "prepared pixels run from 0 to 255"),
    ],
)
def test_a_preparation_is_neither_guessed_nor_taken_if_it_ruins(plait, quantised, flags, message):
    save_image_model(np.uint8, quantised)
    assert message in plait.error(f"{RUN} {flags}")


@pytest.mark.parametrize(
    ("quantised", "flags", "expected"),
    [
        ((1 / 256, 0), "", [255 / 256, 200 / 256]),
        ((1 / 128, 128), "--scores raw", [127 / 128, 72 / 128]),
        ((1 / 128, 128), "", (np.exp(FLAT / 128) / np.exp(FLAT / 128).sum())[[5, 4]]),
    ],
)
def test_top_dequantises(plait, quantised, flags, expected):
    save_image_model(np.uint8, quantised)
    plait(f"{RUN} --top 2 --labels labels.txt {flags}")
    result = np.load("out.npz")
    assert result["labels"].tolist() == [["f", "e"]]
    np.testing.assert_allclose(result["scores"], [expected], rtol=1e-6)


def test_a_stateful_model_runs_on_tensors_but_not_on_rows(plait):
    save(counter())
    assert "keeps state between calls" in plait.error(RUN)
    np.save("in.npy", [[4]])
    plait("run model.tflite in.npy -o out.npz")
    assert np.load("out.npz")["total"].item() == FIRST + 5


def test_the_reports_and_compile_take_a_stateful_model(plait):
    save(counter())
    assert "Compiled" in plait("compile model.tflite --shape index=1,1").err
    assert "keeps state" in plait("explain model.tflite").out
    assert json.loads(plait("profile model.tflite --json").out)


def test_bench_takes_the_peers_that_read_the_format(plait):
    save(unary(main="NEG"))
    engines = json.loads(plait("bench model.tflite --json").out)["engines"]
    assert {name: row["error"] for name, row in engines.items()} == dict.fromkeys(
        ["plait", "litert", "openvino"], 0
    )
    assert "onnxruntime cannot read" in plait.error("bench model.tflite --against onnxruntime")


def test_bench_goes_on_without_a_peer_that_was_not_named(plait):
    save(unary(negate="NEG", magnitude="ABS"))
    printed = plait("bench model.tflite --signature magnitude --json")
    assert list(json.loads(printed.out)["engines"]) == ["plait", "litert"]
    assert "without openvino" in printed.err
    named = "bench model.tflite --signature magnitude --against openvino"
    assert "cannot choose a signature" in plait.error(named)


def test_bench_compares_the_first_call_of_a_stateful_model(plait):
    save(counter())
    report = json.loads(plait("bench model.tflite --against litert --json").out)
    assert report["engines"]["plait"]["error"] == 0


def test_a_quantised_model_needs_the_reference_kernels(plait, monkeypatch):
    save_image_model(np.uint8, (1 / 128, 128))
    monkeypatch.setattr(LITERT, "is_installed", lambda: False)
    assert "pip install ai-edge-litert" in plait.error("bench model.tflite")
