"""The operators that read maps, against ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest

import plait
from tests.models import assert_agree, run_onnxruntime


def built(types, node):
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'
    source = onnx.parser.parse_model(
        f"{header} g (map({types}) x) => (y) {{ y = ai.onnx.ml.{node}(x) }}"
    )
    source.graph.input[0].type.map_type.value_type.tensor_type.ClearField("shape")
    return source


NAMES = 'DictVectorizer<string_vocabulary = ["a", "c", "b"]>'
NUMBERS = "DictVectorizer<int64_vocabulary = [7, -1, 3]>"
CAST = 'CastMap<cast_to = "TO_{}", map_form = "{}", max_map = 5>'


@pytest.mark.parametrize(
    ("types", "node", "x"),
    [
        ("string, float", NAMES, {"b": 0.1, "a": 4.0, "unknown": 1.0}),
        ("int64, float", NUMBERS, {-1: 2.5}),
        *(
            ("int64, float", CAST.format(to, form), {3: -2.7, 1: 0.1})
            for to in ("FLOAT", "INT64", "STRING")
            for form in ("DENSE", "SPARSE")
        ),
    ],
)
def test_against_onnxruntime(types, node, x):
    source = built(types, node)
    for _ in ("compiled", "from the cache"):
        found = plait.load(source, strict=True)(x)
        assert_agree([found], run_onnxruntime(source, {"x": x}))


@pytest.mark.parametrize(
    ("types", "node", "x", "expected"),
    [
        ("string, double", NAMES, {}, np.float64([0, 0, 0])),
        ("string, float", NAMES, {"c": 1}, np.float32([0, 1, 0])),
        ("string, int64", NAMES, {"c": 2**60 + 1}, np.int64([0, 2**60 + 1, 0])),
        ("int64, string", NUMBERS, {3: "é"}, np.array(["", "", "é"], object)),
        (
            "int64, string",
            CAST.format("FLOAT", "DENSE"),
            {3: "-2.5", 1: "16"},
            np.float32([16, -2.5]),
        ),
        ("int64, string", CAST.format("INT64", "SPARSE"), {3: "-2.5"}, np.int64([0, 0, 0, -2, 0])),
        (
            "int64, string",
            CAST.format("STRING", "DENSE"),
            {3: "b", 1: "a"},
            np.array(["a", "b"], object),
        ),
    ],
)
def test_maps_that_onnxruntime_cannot_be_fed_from_python(types, node, x, expected):
    assert_agree([plait.load(built(types, node))(x)], [expected[None]])


@pytest.mark.parametrize(
    ("types", "node", "x", "complaint"),
    [
        ("string, float", NAMES, {1: 1.0}, "string keys, found 1"),
        ("string, float", NAMES, {"a": "1"}, "float32 values, found '1'"),
        ("string, int64", NAMES, {"a": 0.5}, "int64 values, found 0.5"),
        ("int64, float", 'CastMap<map_form = "SPARSE", max_map = 2>', {2: 1.0}, "key 2 is out of"),
    ],
)
def test_a_map_that_does_not_fit(types, node, x, complaint):
    with pytest.raises(plait.InputError, match=complaint):
        plait.load(built(types, node))(x)
