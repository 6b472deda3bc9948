"""What only a call can tell: axes and sizes that arrive as data, ranks, sequences, optionals."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import plait
from plait.backends.cpu import jit
from plait.runtime.vm import host_ops
from tests.models import assert_agree, model, noise, run_onnxruntime


def parse(text, imports='"" : 21'):
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text}")


def agree(loaded, source, **feeds):
    feeds = {name: np.asarray(value) for name, value in feeds.items()}
    assert_agree(loaded.run(feeds).values(), run_onnxruntime(source, feeds))


@pytest.fixture
def compilations(monkeypatch):
    made, init = [], jit.Library.__init__
    plait.load(model("y = Neg(x)", x="float32[1]"))  # The pool's own code is compiled by now.
    monkeypatch.setattr(jit.Library, "__init__", lambda *a: made.append(None) or init(*a))
    return made


AXES = model(
    "t = Tanh(x); y1 = Neg(t); y2 = Exp(ReduceSum(t, axes, keepdims=0))",
    x="float32[a, b, 3]",
    axes="int64[n]",
)


def test_an_axis_that_arrives_as_an_input(backend):
    loaded = plait.load(AXES, backends=[backend], strict=True)
    assert [spec.shape for spec in loaded.outputs] == [("a", "b", 3), None]
    for axes in ([0], [-1], [1, 2], [0]):
        agree(loaded, AXES, x=noise(2, 5, 3), axes=axes)
    with pytest.raises(plait.InputError, match=r"\(ReduceSum\): axis 3 is out of range"):
        loaded(noise(2, 5, 3), [3])


def test_only_a_new_value_of_an_axis_compiles(compilations):
    loaded = plait.load(AXES)
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda n: loaded(noise(n, 4, 3), [1]), range(8)))
    assert len(compilations) == 2
    loaded(noise(1, 4, 3), [0])
    assert len(compilations) == 3


def test_old_versions_are_dropped(compilations, monkeypatch):
    monkeypatch.setattr(host_ops, "SPECIALISATIONS", 2)
    loaded = plait.load(AXES)
    for axis in (0, 1, 0, 2, 0, 1):
        loaded(noise(1, 4, 3), [axis])
    assert len(compilations) == 1 + 4


def test_a_shape_that_arrives_as_an_input_never_compiles(compilations):
    source = model("y = Softmax(Reshape(Tanh(x), shape))", x="float32[n, 6]", shape="int64[3]")
    loaded = plait.load(source, strict=True)
    compilations.clear()
    for shape in ([4, 3, 2], [-1, 1, 8], [0, -1, 2], [0, 0, 1]):
        agree(loaded, source, x=noise(4, 6), shape=shape)
    assert not compilations
    for shape in ([5, 5, 1], [-1, -1, 2], [-2, 3, -4], [1, 24, 0], [2**62, 4, 0]):
        with pytest.raises(plait.InputError, match=r"\(Reshape\)"):
            loaded(noise(4, 6), shape)


def test_squeezing_whichever_sizes_are_one(backend):
    source = model("y = Softmax(Squeeze(Tanh(x)))", x="float32[a, b, 3]")
    loaded = plait.load(source, backends=[backend], strict=True)
    for shape in ((1, 1), (1, 5), (2, 5), (7, 2), (0, 1)):
        agree(loaded, source, x=noise(*shape, 3))


def test_an_input_of_unknown_rank(backend):
    source = parse("(float[] x) => (float[] y) { t = Transpose(x)  y = Exp(t) }")
    loaded = plait.load(source, backends=[backend], strict=True)
    assert (loaded.inputs[0].dtype, loaded.inputs[0].shape) == (np.float32, None)
    for shape in ((), (3,), (2, 3), (4, 5)):
        agree(loaded, source, x=noise(*shape))


def test_sequences_go_in_and_come_out_as_lists(backend):
    source = parse("(seq(float[n]) s, float[2] x) => (seq(float[]) y) { y = SequenceInsert(s, x) }")
    loaded, item = plait.load(source, backends=[backend], strict=True), noise(3)
    assert (loaded.inputs[0].kind, loaded.outputs[0].kind) == ("sequence", "sequence")
    given = [item, [1, 2]]
    result = loaded(given, [3, 4])
    assert_agree(result, [item, np.float32([1, 2]), np.float32([3, 4])])
    assert len(given) == 2
    assert not np.shares_memory(result[0], item)
    with pytest.raises(plait.InputError, match="'s': expected a sequence, found ndarray"):
        loaded(item, [3, 4])


def test_a_sequence_is_no_tensor():
    loaded = plait.load(parse("(seq(float[n]) s) => (float[] y) { y = Neg(s) }"))
    with pytest.raises(plait.InputError, match=r"\(Neg\): expected a tensor"):
        loaded([[1.0]])


@pytest.mark.parametrize("split", ["None", "2", "[1, 4]", "s"])
@pytest.mark.parametrize("size", [5, "n"])
def test_splitting_into_a_sequence(split, size):
    text = f"p = SplitToSequence(x, {split}, axis=1); "
    text += "y = Neg(SequenceAt(p, -1)); y1 = SequenceLength(p)"
    source = model(text, x=f"float32[2, {size}]", s="int64[]")
    agree(plait.load(source, strict=True), source, x=noise(2, 5), s=3)


def test_a_position_outside_a_sequence():
    loaded = plait.load(
        model("y = SequenceAt(SequenceConstruct(x, x), i)", x="float32[1]", i="int64[]")
    )
    with pytest.raises(plait.InputError, match="position -3 is out of range for a sequence of 2"):
        loaded([1], -3)


def test_an_optional_input_may_be_left_out(backend):
    source = parse("""(float[2] x, optional(float[2]) o) => (float[] y) {
        has = OptionalHasElement(o)
        y = If(has) <
            then_branch = a () => (float[] p) { e = OptionalGetElement(o)  p = Add(x, e) },
            else_branch = b () => (float[] p) { p = Neg(x) }>
    }""")
    loaded = plait.load(source, backends=[backend], strict=True)
    assert loaded([1, 2], [10, 20]).tolist() == [11, 22]
    assert loaded([1, 2]).tolist() == loaded([1, 2], None).tolist() == [-1, -2]


FUNCTIONS = """(float[n] x) => (float[] y) { t = local.Leaky<slope = 0.5>(x)  y = local.Twice(t) }
<domain: "local", opset_import: ["" : 21]>
Leaky <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
<domain: "local", opset_import: ["" : 21, "local" : 1]>
Twice (a, limit) => (b) { c = local.Leaky(a)  d = Add(c, c)  b = Clip(d, limit) }
"""


def test_local_functions(backend):
    source = parse(FUNCTIONS, '"" : 21, "local" : 1')
    assert plait.load(source, backends=[backend], strict=True)([-8, 3]).tolist() == [-2, 6]


def test_an_omitted_input_does_not_hide_a_bodys_parameter():
    text = """(int64 m, float[1] x) => (float[] y) { y = local.Doubled(m, x) }
    <domain: "local", opset_import: ["" : 21]>
    Doubled (m, a, p) => (b) { b = Loop(m, "", a) <body = g (int64 i, bool c, float[1] p)
        => (bool go, float[1] q) { go = Identity(c)  q = Add(p, p) }> }"""
    assert plait.load(parse(text, '"" : 21, "local" : 1'))(3, [1]).tolist() == [8]


def test_a_function_that_calls_itself():
    source = parse(FUNCTIONS.replace("c = local.Leaky", "c = local.Twice"), '"" : 21, "local" : 1')
    with pytest.raises(plait.ModelError, match=r"local\.Twice calls itself"):
        plait.load(source)


LONG_TAIL = """(string[n] words, float[n] x) => (float[] y, seq(map(int64, float)) named) {
    codes = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "é"], values_floats = [1.0, 2.0]>(words)
    matrix = Constant<value = float[1, 1] {1}>()
    one = Det(matrix)
    same = Mul(codes, one)
    y = Mul(same, x)
    named = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 9]>(y)
}"""


def test_the_long_tail_runs_with_one_warning():
    source = parse(LONG_TAIL, '"" : 21, "ai.onnx.ml" : 4')
    with pytest.warns(UserWarning, match=r"'one' \(Det\)"):
        loaded = plait.load(source)
    with warnings.catch_warnings(action="error"):
        y, named = loaded(["é", "a"], [10, 20])
    assert (y.tolist(), named) == ([20, 20], [{7: 20, 9: 20}])
    with pytest.raises(plait.InputError, match="'words': expected strings, found int64"):
        loaded([1, 2], [10, 20])
    with pytest.raises(plait.UnsupportedError, match=r"(?s)strict.*Det"):
        plait.load(source, strict=True)
