"""Small files that ask for too much are refused before it is built or allocated."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import plait
from plait.frontends.common import size_limits
from plait.ir import tally
from plait.support import limits
from plait.support.resources import allowed_memory
from tests.frontends.tflite.test_importer import sparse_weights
from tests.models import assert_agree, model, noise

BIG = 2**42
X = noise(2)
BACKENDS = pytest.mark.parametrize("name", ["reference", "cpu"])


def parse(text, functions=""):
    header = '<ir_version: 10, opset_import: ["" : 21, "own" : 1]>'
    return onnx.parser.parse_model(f"{header} g {text} {functions}")


def function(signature, body):
    return f'<domain: "own", opset_import: ["" : 21, "own" : 1]> {signature} {{ {body} }}'


def calls(depth, body="y = own.f{0}(x)"):
    """Functions that each call the next."""
    bodies = [*(body.format(i + 1) for i in range(depth - 1)), "y = Neg(x)"]
    functions = "".join(function(f"f{i} (x) => (y)", each) for i, each in enumerate(bodies))
    return parse("(float[2] x) => (float[] y) { y = own.f0(x) }", functions)


def loops(depth, innermost):
    text = innermost.format(f"x{depth}", f"y{depth}")
    for i in range(depth, 0, -1):
        text = f"""y{i - 1} = Loop(m, "", x{i - 1}) <body = b (int64 i{i}, bool c{i}, float[] x{i})
            => (bool go{i}, float[] y{i}) {{ go{i} = Identity(c{i}) {text} }}>"""
    return parse(f"(int64 m, float[2] x0) => (float[] y0) {{ {text} }}")


def refusal(error, message, action, *arguments, **options):
    """It fails, and NumPy has been asked for little memory on the way."""
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message):
            action(*arguments, **options)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_functions_that_multiply_their_nodes():
    source = calls(24, "t = own.f{0}(x)  y = own.f{0}(t)")
    with pytest.raises(plait.UnsupportedError, match=r"25,165,823 nodes.*limit is 200,000"):
        plait.load(source)


def test_the_limit_on_nodes_is_exact(monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_NODES", 4)
    assert_agree([plait.load(calls(3), backends=["reference"])(X)], [-X])
    with pytest.raises(plait.UnsupportedError, match="has 5 nodes"):
        plait.load(calls(4))


@BACKENDS
def test_the_deepest_nesting_runs(name):
    assert_agree([plait.load(calls(limits.MAX_NESTING), backends=[name])(X)], [-X])
    loaded = plait.load(loops(limits.MAX_NESTING, "{1} = Neg({0})"), backends=[name])
    assert_agree([loaded(1, X)], [-X])


@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 1, 2000])
def test_functions_that_nest_too_deep(depth):
    with pytest.raises(plait.UnsupportedError, match="nest more than 24 deep"):
        plait.load(calls(depth))


def test_loops_that_nest_too_deep():
    with pytest.raises(plait.UnsupportedError, match="nest more than 24 deep"):
        plait.load(loops(limits.MAX_NESTING + 1, "{1} = Neg({0})"))


def test_depth_counts_through_a_body_that_was_first_met_higher_up():
    chain = [[]]
    for _ in range(limits.MAX_NESTING):
        chain.append([chain[-1]])
    size_limits.check_extent(chain[:-1], len, iter)
    with pytest.raises(plait.UnsupportedError, match="nest more than"):
        size_limits.check_extent(chain, len, iter)


def test_a_function_that_calls_itself_through_the_default_of_an_attribute():
    body = """c = Constant<value = bool {1}>()
        y = If(c) <then_branch: graph = @arm, else_branch: graph = @arm>"""
    source = parse("() => (float[] y) { y = own.f() }", function("f () => (y)", body))
    again = parse("() => (float[] z) { z = own.f() }").graph
    source.functions[0].attribute_proto.append(helper.make_attribute("arm", again))
    with pytest.raises(plait.UnsupportedError, match="nest more than"):
        plait.load(source)


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_REGIONS", "300 branches and bodies"), ("MAX_OPS", "300 ops")]
)
def test_loops_whose_bodies_are_built_again_and_again(limit, message, monkeypatch):
    monkeypatch.setattr(tally, limit, 300)
    plait.load(loops(20, "{1} = Neg({0})"), backends=["reference"])
    with pytest.raises(plait.UnsupportedError, match=f"more than {message}"):
        plait.load(loops(20, "{1} = Concat<axis = 0>({0}, {0})"))


def test_a_slice_whose_start_is_the_counter_doubled_forty_times():
    steps = " ".join(f"i{k + 1} = Add(i{k}, i{k})" for k in range(40))
    source = parse(f"""(int64 m, float[2] x) => (float[] y) <int64[1] one = {{1}}> {{
        y = Loop(m, "") <body = b (int64 i0, bool c) => (bool go, float[] row) {{ go = Identity(c)
        {steps}  start = Mul(i40, one)  end = Add(start, one)  row = Slice(x, start, end) }}> }}""")
    assert_agree([plait.load(source, backends=["reference"])(1, X)], [X[None, :1]])


GROWERS = {
    "ConstantOfShape({n})": "[{}]",
    "Range(0, {n}, 1)": "{}",
    "Tile([1.0, 2.0], {n})": "[{}]",
    "Expand([1.0], {n})": "[{}]",
    "Pad([1.0], {n})": "[0, {}]",
    "OneHot([1], {n}, [0.0, 1.0])": "{}",
    "Resize([1.0, 2.0], None, None, {n})": "[{}]",
}


@BACKENDS
@pytest.mark.parametrize("text", GROWERS)
def test_a_result_larger_than_memory(text, name):
    big, small = (np.array(eval(GROWERS[text].format(n))) for n in (BIG, 3))
    message = r"out of memory: .*'y'.* would take [\d,.]+ GB, but the limit"
    fixed = plait.load(model("y = " + text.format(n="N"), N=big), backends=[name])
    refusal(plait.BackendError, message, fixed)
    source = model("y = " + text.format(n="n"), n=f"int64{list(big.shape)}")
    loaded = plait.load(source, backends=[name])
    refusal(plait.BackendError, message, loaded, big)
    assert loaded(small).size < 9


@BACKENDS
def test_tensors_that_fit_only_one_at_a_time(name, monkeypatch):
    monkeypatch.setenv("PLAIT_MEMORY_GB", "0.1")
    text = "e = Softmax(Expand(x, s), axis=0); y = ReduceSum(Softmax(e, axis=1) @ Transpose(e))"
    loaded = plait.load(model(text, x="float32[1]", s="int64[2]"), backends=[name])
    refusal(plait.BackendError, "its tensors would take .* is 100 MB", loaded, [1], [4000, 4000])
    assert loaded([1], [4, 4]).item() == pytest.approx(4)


def test_tensors_between_clusters(monkeypatch):
    monkeypatch.setenv("PLAIT_MEMORY_GB", "0.1")
    source = model("y = ReduceSum(Abs(Neg(Tile(x, [10000000]))))", x="float32[2]")
    loaded = plait.load(source, pin={"Neg": "reference"})
    refusal(plait.BackendError, "between clusters would take 160 MB", loaded, X)


def test_the_results_of_all_shards(monkeypatch):
    monkeypatch.setenv("PLAIT_MEMORY_GB", "0.1")
    loaded = plait.load(model("y = x @ W", x="float32[n, 1]", W=noise(1, 10**4)), batch_size=8)
    refusal(plait.BackendError, "10,000 rows would take 400 MB", loaded, noise(10**4, 1))


def test_random_numbers(monkeypatch):
    monkeypatch.setenv("PLAIT_MEMORY_GB", "0.1")
    loaded = plait.load(model("y = RandomNormal(shape=[100000000])"))
    refusal(plait.BackendError, "random numbers would take 400 MB", loaded)


STACKING = """(int64 m, bool start, float[n] x) => (float[] y) {{ y = Loop(m, {}) <body = b
    (int64 i, bool c) => (bool go, float[] row) {{ go = Identity(c)  row = Neg(x) }}> }}"""


@BACKENDS
@pytest.mark.parametrize("condition", ['""', "start"])
def test_a_loop_that_stacks_without_end(condition, name, monkeypatch):
    monkeypatch.setenv("PLAIT_MEMORY_GB", "0.04")
    loaded, x = plait.load(parse(STACKING.format(condition)), backends=[name]), noise(10**4)
    refusal(plait.BackendError, "out of memory: .*'y'", loaded, 2**36, True, x)
    assert_agree([loaded(300, True, x)], [np.tile(-x, (300, 1))])


def test_constants_that_double_are_left_to_the_call(monkeypatch):
    monkeypatch.setattr("plait.passes.simplify.MAX_FOLDED_FROM_PARTS", 2**20)
    lines = [f"u{i + 1} = Concat(u{i}, Neg(u{i}), axis=0)" for i in range(40)]
    source = model("\n".join([*lines, "y = Neg(u40)"]), u0=X)
    refusal(plait.BackendError, "its results", lambda: plait.load(source, backends=["reference"])())


def test_all_the_folded_constants_together(monkeypatch):
    monkeypatch.setenv("PLAIT_MEMORY_GB", "0.02")
    lines = [f"y{i} = Range({i}, {i + 2**18}, 1)" for i in range(100)]
    refusal(plait.BackendError, "node .* constants folded", plait.load, model("\n".join(lines)))


def test_a_sparse_weight_that_stands_for_too_much():
    source = model("y = x + W", x="float32[1]")
    parts = numpy_helper.from_array(X, "W"), numpy_helper.from_array(np.arange(2))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**28 + 1]))
    refusal(plait.ModelError, "sparse tensor 'W'.* too large", plait.load, source)


@pytest.mark.parametrize("place", ["weights", "constants", "function"])
def test_all_the_sparse_tensors_together(place, monkeypatch):
    monkeypatch.setenv("PLAIT_MEMORY_GB", "0.1")

    def sparse(name):
        parts = numpy_helper.from_array(X, name), numpy_helper.from_array(np.arange(2))
        return helper.make_sparse_tensor(*parts, [10**7])

    def constant(name):
        return helper.make_node("Constant", [], [name], sparse_value=sparse(name))

    used = "a = own.f(x) b = own.f(x) c = own.f(x)" if place == "function" else ""
    text = f"(float[1] x) => (float[] y) {{ {used} y = Sum(x, a, b, c) }}"
    source = parse(text, function("f (x) => (y)", "y = Add(x, w)"))
    source.functions[0].node.append(constant("w"))
    source.graph.sparse_initializer.extend(map(sparse, "abc" * (place == "weights")))
    source.graph.node.extend(map(constant, "abc" * (place == "constants")))
    refusal(plait.BackendError, "sparse tensors .* would take 120", plait.load, source)


def test_external_data_in_a_constant_node(monkeypatch, tmp_path):
    monkeypatch.setenv("PLAIT_MEMORY_GB", "0.001")
    source = model("y = x + W", x="float32[1]")
    value = numpy_helper.from_array(noise(300_000))
    source.graph.node.append(helper.make_node("Constant", [], ["W"], value=value))
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, convert_attribute=True)
    with pytest.raises(plait.BackendError, match=r"external data would take 1\.2"):
        plait.load(tmp_path / "m.onnx")


def test_the_sparse_tensors_of_a_tflite_file(monkeypatch):
    monkeypatch.setenv("PLAIT_MEMORY_GB", "1e-8")
    with pytest.raises(plait.BackendError, match="sparse and packed tensors would take"):
        plait.load(sparse_weights())


@pytest.mark.parametrize("shape", [[2**40, 2**40], [0, 2**62], [1] * 33])
def test_an_input_that_no_array_could_be(shape):
    with pytest.raises(plait.UnsupportedError, match=r"input 'x'.* too large"):
        plait.load(model("y = Identity(x)", x=f"float32{shape}"))


def test_a_row_that_is_declared_absurdly_large():
    source = parse(STACKING.format('""').replace("float[] row", f"float[{2**62}] row"))
    assert_agree([plait.load(source)(1, True, X)], [-X[None]])


@pytest.mark.parametrize("text", ["plenty", "0", "-1", "nan"])
def test_a_limit_that_is_no_amount(text, monkeypatch):
    monkeypatch.setenv("PLAIT_MEMORY_GB", text)
    with pytest.raises(plait.InputError, match="PLAIT_MEMORY_GB must be a positive number"):
        plait.load(model("y = Neg(x)", x="float32[2]"))(X)


def test_the_default_heeds_the_cgroups(tmp_path):
    files = {
        "proc/self/cgroup": "0::/a/b\n",
        "sys/fs/cgroup/a/memory.max": "9000\n",
        "sys/fs/cgroup/a/b/memory.max": "max\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert allowed_memory(tmp_path) == 9000
