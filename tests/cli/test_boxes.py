"""Inputs and outputs that are not tensors of a known rank."""

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from plait.tools.bench.agreement import relative_error

X = np.array([[1, -2], [3, 4]], np.float32)
RUN = "run model.onnx x.npy -o"
BENCH = "bench model.onnx --against onnxruntime"


@pytest.fixture(autouse=True)
def files(plait):
    np.save("x.npy", X)


def save(graph):
    header = '<ir_version: 10, opset_import: ["" : 21]> test '
    onnx.save(onnx.parser.parse_model(header + graph), "model.onnx")


def test_a_rank_that_only_the_call_tells(plait):
    save("(float[] x) => (float[] y) { y = Neg (x) }")
    plait(RUN, "out.parquet", "--normalize")
    np.testing.assert_allclose(pq.read_table("out.parquet")["y"][1].as_py(), [-0.6, -0.8], 1e-6)
    assert "--shape x=" in plait.error(BENCH)
    assert "x [2, 5]" in plait(BENCH, "--shape", "x=2,5").out


def test_text_needs_known_ranks(plait, tmp_path):
    save("(int64[] input_ids) => (int64[] y) { y = Neg (input_ids) }")
    (tmp_path / "lines.txt").write_text("a")
    Tokenizer(WordLevel({"a": 0}, "a")).save("tokenizer.json")
    assert "input 'input_ids' has a type or" in plait.error("run model.onnx lines.txt -o out.npz")


def test_an_optional_input_may_be_left_out(plait):
    save("""(float[2, 2] x, optional(float[2, 2]) o) => (float[2, 2] y, bool has) {
        y = Neg (x)
        has = OptionalHasElement (o)
    }""")
    np.savez("both.npz", x=X, o=X)
    plait(RUN, "without.npz")
    plait("run model.onnx both.npz -o with.npz")
    assert [np.load(name)["has"] for name in ("without.npz", "with.npz")] == [False, True]
    assert "x [2, 2]\n" in plait(BENCH).out


@pytest.mark.parametrize("command", [f"{RUN} out.npz", BENCH])
@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(seq(float[2]) x) => (int64 y) { y = SequenceLength (x) }", "input 'x'"),
        ("(float[2, 2] x) => (seq(float[2, 2]) y) { y = SequenceConstruct (x) }", "output 'y'"),
    ],
)
def test_sequences_are_refused(plait, command, graph, message):
    save(graph)
    assert f"{message} is a sequence" in plait.error(command)


def test_an_output_without_a_value_is_refused(plait):
    save("(float[2, 2] x) => (optional(float[2]) y) { y = Optional <type = float[2]> () }")
    assert "output 'y' has no value" in plait.error(RUN, "out.npz")


def test_strings(plait):
    save("(string[n] x) => (string[n] y) { y = StringConcat (x, x) }")
    np.save("x.npy", ["a", "bc"])
    plait(RUN, "out.npz", "--backends", "reference")
    plait(RUN, "out.parquet", "--backends", "reference")
    assert np.load("out.npz")["y"].tolist() == ["aa", "bcbc"]
    assert pq.read_table("out.parquet")["y"].to_pylist() == ["aa", "bcbc"]
    assert "takes strings" in plait.error(BENCH)
    plait(BENCH, "--inputs", "x.npy", "--backends", "reference")


def test_a_type_that_the_formats_lack_is_widened(plait):
    save("(float[2, 2] x) => (bfloat16[2, 2] y) { y = Cast <to = 16> (x) }")
    plait(RUN, "out.npz", "--backends", "reference")
    np.testing.assert_array_equal(np.load("out.npz")["y"], X, strict=True)


def test_complex_numbers(plait):
    save("(complex64[2, 2] x) => (complex64[2, 2] y) { y = Identity (x) }")
    np.save("x.npy", x := X * np.complex64(1j))
    assert "no complex numbers" in plait.error(RUN, "out.parquet")
    plait(RUN, "out.npz")
    assert relative_error(np.load("out.npz")["y"], x) == 0
    assert relative_error(-x, x) == 2
