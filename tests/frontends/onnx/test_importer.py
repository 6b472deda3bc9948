"""Graphs that are malformed, or that ask for what Plait lacks."""

import random
import resource

import numpy as np
import onnx
import psutil
import pytest

import plait
from tests.cases import CASES
from tests.models import assert_agree, model, noise

INPUTS = {"x": "float32[2, 3]", "i": "int64[2]", "image": "float32[1, 2, 4]"}


def load(source):
    return plait.load(source, backends=["reference"])


@pytest.mark.parametrize("reader", ["y = Identity(bad)", "y = Abs(x)"], ids=["live", "dead"])
@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Abs(other); other = Abs(bad)", "cycle"),
        ("Abs(bad)", "cycle"),
        ("Abs(ghost)", "'ghost', which nothing defines"),
        ("Abs(x); bad = Neg(x)", "a second time"),
        ("x + i", "float32 and int64"),
        ("Exp(i)", "expected floating-point elements"),
        ("Where(x, x, x)", "expected boolean elements"),
        ("Gather(x, x)", "expected signed integer"),
        ("x + Transpose(x)", "cannot broadcast 3 with 2"),
        ("x @ x", "3 and 2"),
        ("x @ 1.0", "expected matrices"),
        ("Gemm(x, image)", "cannot multiply"),
        ("Conv(x, image)", "does not fit"),
        ("Conv(image, [[[1.0]]])", "expected 1 channels, found 2"),
        ("Conv(image, image, group=0)", "at least one group"),
        ("Conv(image, image, kernel_shape=[3])", "expected filters of size 3, found 4"),
        ("MaxPool(image, kernel_shape=[5])", "5 does not fit into 4"),
        ("MaxPool(image, kernel_shape=[2], strides=[0])", "must be positive"),
        ("Softmax(x, axis=2)", "axis 2 is out of range"),
        ("Softmax(x, axis=0.5)", "type"),
        ("Softmax(x, colour=1)", "colour"),
        ("Concat(x, image, axis=0)", "ranks differ"),
        ("Concat(x, None, axis=0)", "input 1 has no name"),
        ("Add(x)", "input size 1"),
        ("Add(x, None)", "empty string"),
        ("Reshape(x, [4, -1])", "cannot reshape 6 elements"),
        ("Reshape(x, [-1, -1])", "more than one -1"),
        ("Transpose(x, perm=[0, 0])", "not an order"),
        ("Squeeze(x, [0])", "found 2"),
        ("Unsqueeze(x, [0, 0])", "repeat"),
        ("Slice(x, [0], [1], [0], [0])", "step is zero"),
        ("Split(x, num_outputs=2)", "num_outputs is 2"),
        ("Pad(x, [1, 1])", "2 pads for 2 axes"),
        ("Gather([1, 2], 2)", "index 2 is out of range"),
        ("Cast(x, to=999)", "not an ONNX element type"),
    ],
)
def test_a_malformed_node_is_named(node, message, reader):
    with pytest.raises(plait.ModelError, match=message) as caught:
        load(model(f"bad = {node}; {reader}", **INPUTS))
    assert "'bad'" in str(caught.value)


@pytest.mark.parametrize(
    "text",
    ["y = Expand(x, [4294967296, 4294967296, 1, 1])", f"y = Unsqueeze(x, {list(range(70))})"],
)
def test_a_tensor_past_the_limits(text):
    with pytest.raises(plait.UnsupportedError, match=r"'y'.*too large"):
        load(model(text, **INPUTS))


def test_all_unknown_operators_are_listed_at_once():
    proto = model("y = Wobble(Abs(Wibble(x)))", **INPUTS)
    with pytest.raises(plait.UnsupportedError, match=r"unsupported operators: Wibble, Wobble$"):
        load(proto)


def test_a_dead_node_need_not_be_supported_or_fit_the_inputs():
    text = "a = Abs(Reshape(x, i)); b = Reshape(x, [7]); y = Neg(x)"
    assert load(model(text, x="float32[n]", i="int64[1]"))([1, 2], [0]).tolist() == [-1, -2]


@pytest.mark.parametrize("opset", [6, 1000, 2**40])
def test_an_opset_out_of_range(opset):
    with pytest.raises(plait.UnsupportedError, match=f"opset {opset}"):
        load(model("y = x + x", opset, **INPUTS))


def test_an_operator_of_another_domain():
    proto = model("y = Gelu(x)", **INPUTS)
    proto.graph.node[0].domain = "org.example"
    with pytest.raises(plait.UnsupportedError, match=r"org\.example\.Gelu"):
        load(proto)


def test_the_standard_domain_by_its_long_name():
    proto = model("y = Det(x)", x="float32[2, 2]")
    proto.graph.node[0].domain = "ai.onnx"
    assert load(proto)([[2, 0], [0, 4]]) == pytest.approx(8)


def test_what_the_reference_gets_wrong_is_refused_at_load():
    text = "y, a, b, c, d = BatchNormalization(image, s, s, s, s)"
    with pytest.raises(plait.UnsupportedError, match="outputs past the first 1"):
        plait.load(model(text, 9, s="float32[2]", **INPUTS), strict=True)


def test_a_scan_over_rows_of_different_lengths_is_refused():
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 8]>
        g (int64[2] n, float[2, 3, 1] x) => (float[2, 3, 1] y) {
            y = Scan(n, x) <num_scan_inputs = 1, body = f (float[1] p) => (float[1] q) {
                q = Neg(p)
            }>
        }""")
    with pytest.raises(plait.UnsupportedError, match="sequence_lens"):
        load(proto)


@pytest.mark.parametrize(
    "call",
    [
        "Upsample(x)",
        "Scatter(x, [[0]])",
        "Scatter(x, [[0]], [[1.0]], axis=0.5)",
        "GroupNormalization(x, [1.0], [0.0])",
    ],
)
def test_a_deprecated_operator_is_checked_too(call):
    with pytest.raises(plait.ModelError, match=r"'y'.*its (input|attribute)"):
        load(model(f"y = {call}", 18, **INPUTS))


def test_a_file_is_judged_by_its_operators():
    proto = model("y = Abs(x)", 6, x="float32[]")
    proto.ir_version = 99
    proto.opset_import.append(onnx.helper.make_opsetid("org.example", 1000))
    assert load(proto)(-2) == 2


def test_layer_norm_from_before_it_was_standard():
    proto = model("y = LayerNormalization(x, [2.0], epsilon=0.0)", 11, x="float32[2]")
    assert load(proto)([3, 5]).tolist() == [-2, 2]


def test_nodes_may_come_in_any_order():
    assert load(model("y = Neg(t); t = Abs(x)", x="float32[]"))(-2) == -2


def test_a_long_chain_needs_no_deep_stack():
    text = "; ".join(f"t{i + 1} = Neg(t{i})" for i in range(1500)) + "; y = Neg(t1500)"
    assert load(model(text, t0="float32[]"))(2) == -2


def test_a_declared_shape_is_a_hint_but_a_declared_type_is_not():
    proto = model("y = Abs(x)", x="float32[n]")
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [5, 5]))
    assert load(proto).outputs[0].shape == ("n",)
    proto.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    with pytest.raises(plait.ModelError, match=r"'y' is declared as int64.*\(Abs\) gives float32"):
        load(proto)


def test_weights_listed_among_the_inputs_are_weights():
    proto = model("y = x + W", x="float32[2]", W=noise(2))
    proto.graph.input.append(onnx.helper.make_tensor_value_info("W", 1, [2]))
    assert_agree([load(proto)(np.zeros(2))], [noise(2)])


def mutated(content, rng):
    damaged = bytearray(content)
    for _ in range(rng.choice([1, 1, 2])):
        at = rng.randrange(len(damaged))
        damaged[at] = rng.choice([0, 1, 255, rng.randrange(256), damaged[at] ^ 1, damaged[at] ^ 2])
    return bytes(damaged)


@pytest.fixture
def little_memory():
    """One changed byte can ask for gigabytes, which the system might grant."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.long
@pytest.mark.usefixtures("little_memory")
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_damaged_model_gives_a_result_or_one_of_plaits_errors():
    rng, outcomes = random.Random(0), set()
    for case in CASES:
        content = case.model(rng.choice(["static", "symbolic"])).SerializeToString()
        for _ in range(4):
            try:
                outcomes.add(type(load(mutated(content, rng)).run(case.feeds, timeout=5)))
            except plait.PlaitError as error:
                outcomes.add(next(c for c in type(error).__mro__ if c.__name__ in plait.__all__))
    assert outcomes >= {dict, plait.ModelError, plait.UnsupportedError, plait.InputError}
