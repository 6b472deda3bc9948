"""Which importer gets a model, and what a TFLite model looks like from outside."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import plait
from plait.frontends import import_model
from tests.frontends.tflite.files import Graph
from tests.models import model
from tests.tflite_models import flattener, unary

X = np.array([[1, -2, 3, -4]], np.float32)
ONNX = model("y = Neg(x)", x="float32[1, 4]").SerializeToString()


@pytest.mark.parametrize("name", ["model.tflite", "model.onnx", "model"])
def test_the_content_tells_the_format(tmp_path, name):
    (tmp_path / name).write_bytes(unary(main="NEG"))
    np.testing.assert_array_equal(plait.load(str(tmp_path / name))(X), -X)


@pytest.mark.parametrize(
    "read",
    [
        lambda path: plait.load(path).outputs[0].name,
        lambda path: import_model(path).output_names[0],
    ],
)
def test_a_pipe_is_read_once(tmp_path, read):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[unary(main="NEG")], daemon=True).start()
    assert read(pipe) == "y"


@pytest.mark.parametrize("content", [b"", b"\x1c\0\0\0TF", unary(main="NEG")[:60], ONNX], ids=len)
def test_a_file_is_refused_as_what_its_name_says(tmp_path, content):
    (tmp_path / "model.TFLITE").write_bytes(content)
    with pytest.raises(plait.ModelError, match="TFLite"):
        plait.load(tmp_path / "model.TFLITE")


def test_onnx_is_never_imported_and_the_importer_only_once(tmp_path):
    graph = Graph()
    # The name is how an ONNX file spells external data.
    x = graph.input((1, 4), name="\n\x08location")
    (path := tmp_path / "model").write_bytes(graph.output(graph.apply("NEG", [x])).content())
    script = (
        "import sys, plait; plait.load(sys.argv[1])([[1, 2, 3, 4]]); "
        "print(*(name in sys.modules for name in ('onnx', 'plait.frontends.tflite')))"
    )
    command = [sys.executable, "-c", script, path]
    printed = [subprocess.check_output(command, text=True).strip() for _ in range(2)]
    assert printed == ["False True", "False False"]


def test_each_signature_has_its_own_place_in_the_cache():
    content = unary(negate="NEG", magnitude="ABS")
    np.testing.assert_array_equal(plait.load(content, signature="negate")(X), -X)
    np.testing.assert_array_equal(plait.load(content, signature="magnitude")(X), abs(X))


def test_an_onnx_model_has_no_signature():
    plait.load(ONNX)
    with pytest.raises(plait.InputError, match="ONNX model has one entry point"):
        plait.load(ONNX, signature="main")


def test_a_quantised_input_says_how_to_feed_it():
    loaded = plait.load(flattener((1, 4), np.int8, (0.25, -3)))
    assert [(s.scale, s.zero_point) for s in loaded.inputs + loaded.outputs] == [(0.25, -3)] * 2
    with pytest.raises(plait.InputError, match=r"the scale 0\.25 and the zero point -3"):
        loaded(X)
