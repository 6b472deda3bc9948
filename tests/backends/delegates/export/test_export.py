"""The exported model itself, as ONNX's checker and reference evaluator see it."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from plait import UnsupportedError, ops, passes
from plait.backends.delegates.export import export, refusal
from plait.frontends.onnx import import_model
from plait.ir import F32, Sizes, TensorType, Value, dims
from tests.models import assert_agree, model, noise


def optimised(text, **tensors):
    return passes.with_composites(import_model(model(text, **tensors)).graph)


def whole(exported):
    """The model with its weights inside."""
    proto = onnx.ModelProto()
    proto.CopyFrom(exported.model)
    for tensor in proto.graph.initializer:
        if tensor.name in exported.weights:
            array = exported.weights[tensor.name]
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    onnx.checker.check_model(proto, full_check=True)
    return proto


def evaluate(exported, *inputs, **symbols):
    given = {name: np.array([Sizes(symbols)(size)]) for name, size in exported.sizes.items()}
    feeds = dict(zip(exported.inputs, inputs, strict=True)) | given
    return ReferenceEvaluator(whole(exported)).run(None, feeds)


IMAGE = "float32[n, 3, h, w]"
FORMS = [
    ("y = Relu(Conv(x, W, B))", {"x": IMAGE, "W": noise(4, 3, 1, 1), "B": noise(4)}, "Conv Relu"),
    ("y = Clip(x, 0.0, 6.0)", {"x": IMAGE}, "Clip"),
    ("y = Clip(x, 6.0, 0.0)", {"x": IMAGE}, "Max Min"),
    ("y = HardSwish(x)", {"x": IMAGE}, "HardSigmoid Mul"),
    ("y = LeakyRelu(x)", {"x": IMAGE}, "LeakyRelu"),
    ("y = PRelu(x, S)", {"x": IMAGE, "S": noise(3, 1, 1)}, "PRelu"),
    ("y = x * (Erf(x / 1.4142135) + 1.0) * 0.5", {"x": IMAGE}, "Gelu"),
    ("y = Softmax(x, axis=1)", {"x": IMAGE}, "Softmax"),
    ("y = Reshape(x, [0, 3, 1, -1])", {"x": "float32[n, 3, 4]"}, "Reshape"),
    (
        "y = LayerNormalization(x, S, B)",
        {"x": "float32[n, 5]", "S": noise(5), "B": noise(5, seed=1)},
        "LayerNormalization",
    ),
    (
        "y = Resize(x, None, [1.0, 1.0, 2.0, 3.0], nearest_mode='floor',"
        " coordinate_transformation_mode='asymmetric')",
        {"x": IMAGE},
        "Resize",
    ),
    (
        "y = DequantizeLinear(QuantizeLinear(x, S, Z), S, Z)",
        {"x": IMAGE, "S": np.float32([0.1, 0.2, 0.3]), "Z": np.int8([1, 0, -3])},
        "QuantizeLinear DequantizeLinear",
    ),
]


@pytest.mark.parametrize(("text", "tensors", "expected"), FORMS, ids=[form[0] for form in FORMS])
def test_what_runtimes_fuse_is_written_by_name(text, tensors, expected):
    graph = optimised(text, **tensors)
    exported = export(graph)
    assert [node.op_type for node in exported.model.graph.node] == expected.split()
    x = noise(*Sizes({"n": 2, "h": 4, "w": 5}).shape(graph.inputs[0].shape)) * 4
    original = ReferenceEvaluator(model(text, **tensors))
    assert_agree(evaluate(exported, x), original.run(None, {"x": x}))


def test_a_value_that_is_read_twice_is_computed_once():
    weights = {"W": noise(4, 3, 1, 1), "B": noise(4, 1, 1)}
    exported = export(optimised("y = Conv(x, W)\ny1 = y + B", x=IMAGE, **weights))
    assert [node.op_type for node in exported.model.graph.node].count("Conv") == 1


def test_weights_stay_outside_the_model_and_are_not_copied():
    graph = optimised("y = x @ W", x="float32[n, 300]", W=noise(300, 300))
    exported = export(graph)
    (weights,) = exported.weights.values()
    assert np.shares_memory(weights, graph.nodes[0].inputs[1].data)
    assert exported.model.ByteSize() < 1000


def test_sizes_that_no_input_shows_are_given_or_fixed():
    b, n, m = ops.Builder(), dims.symbol("n"), dims.symbol("m")
    x = Value(TensorType(F32, (n,)))
    graph = b.graph([x], [b.extents([n * n - 2 * m + 1, (n - 7) // 2, dims.minimum(n, m)]), x])
    inputs, expected = [noise(4)], [np.array([7, -2, 4]), noise(4)]

    general = export(graph)
    assert m in general.sizes.values() and n not in general.sizes.values()
    assert_agree(evaluate(general, *inputs, n=4, m=5), expected)

    special = export(graph, Sizes({"n": 4, "m": 5}))
    assert not special.sizes
    assert special.model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 4
    assert_agree(evaluate(special, *inputs), expected)


def test_a_specialised_loop_has_no_symbols_inside():
    text = """<ir_version: 10, opset_import: ["" : 21]> g (int64 m, float[n, 2] x) => (float[] y) {
        y = Loop(m, "", x) <body = body (int64 i, bool c, float[] p) => (bool go, float[] q) {
            go = Identity(c)  s = Shape<end = 1>(p)  f = Cast<to = 1>(s)  q = Add(p, f)
        }>
    }"""
    exported = export(import_model(onnx.parser.parse_model(text)).graph, Sizes({"n": 5}))
    assert not exported.sizes and "dim_param" not in str(exported.model)
    assert_agree(evaluate(exported, np.array(3), noise(5, 2)), [noise(5, 2) + 15])


@pytest.mark.parametrize(
    ("indices", "faults"), [([0, -5, 4], [0, 0]), ([7, 5, -6], [3, -1]), ([], [0, 0])]
)
def test_faults_tell_how_far_indices_missed(indices, faults):
    exported = export(optimised("y = Gather(W, i)", W=noise(5), i="int64[n]"))
    assert [guard.size for guard in exported.guards] == [5]
    assert evaluate(exported, np.array(indices, np.int64))[-1].tolist() == [faults]


def test_constant_indices_need_no_guard():
    assert export(optimised("y = Gather(x, [4, -5])", x="float32[5]")).faults is None


@pytest.mark.parametrize(
    ("text", "x", "reason"),
    [
        ("y = Pow(x, x)", "int32[3]", "wrap around"),
        ("y = Cast(x, to=FLOAT16)", "float64[3]", "round twice"),
        ("y = Cast(x, to=INT4)", "int8[3]", "int4"),
    ],
)
def test_a_node_without_an_exact_form_is_refused(text, x, reason):
    graph = optimised(text, x=x)
    assert reason in refusal(graph.nodes[-1])
    with pytest.raises(UnsupportedError, match=f"node 'y'.*{reason}"):
        export(graph)
