"""Which axes are found to be the batch's, and what is named when none is."""

import numpy as np
import pytest
from hypothesis import given, settings

from plait.frontends.onnx import import_model
from plait.ir import Module
from plait.passes.batch.search import infer_batching
from tests.compiler.test_partition import tangles
from tests.graphs import graphs, inputs_for, run
from tests.models import model, noise
from tests.ops.test_control_flow import parse

W = noise(4, 4)
LSTM = {"W": noise(1, 12, 4), "R": noise(1, 12, 3)}
BY_ROW = """
    n = Gather(Shape(x), 0); rows = Unsqueeze(Range(0, n, 1), [1])
    y = GatherND(x, Concat({}, axis=1))
"""


def found(source):
    batching = infer_batching(import_model(source))
    return (
        batching
        if isinstance(batching, str)
        else (batching.inputs, batching.outputs, batching.fixed)
    )


@pytest.mark.parametrize(
    ("text", "tensors", "expected"),
    [
        ("y = Relu(x @ W)", {"x": "float32[n,4]"}, ((0,), (0,), None)),
        ("y = Transpose(x @ W)", {"x": "float32[n,4]"}, ((0,), (1,), None)),
        (
            "y = x + s; y1 = Neg(s)",
            {"x": "float32[n,4]", "s": "float32[4]"},
            ((0, None), (0, None), None),
        ),
        ("y = x + z", {"x": "float32[-1,4]", "z": "float32[-1,4]"}, ((0, 0), (0,), None)),
        (
            "y = Reshape(Reshape(x, [-1, 4]) @ W, Shape(x))",
            {"x": "float32[n,t,4]"},
            ((0,), (0,), None),
        ),
        ("y = Softmax(x, axis=0)", {"x": "float32[t,n]"}, ((1,), (1,), None)),
        (
            "y, y1 = LSTM(x, W, R, None, None, h, hidden_size=3)",
            {"x": "float32[t,n,4]", "h": "float32[1,n,3]", **LSTM},
            ((1, 1), (2, 1), None),
        ),
        (
            BY_ROW.format("rows, i"),
            {"x": "float32[n,5]", "i": "int64[n,1]"},
            ((0, 0), (0,), None),
        ),
        # A fixed batch.
        (
            "y, y1 = LSTM(x, W, R, hidden_size=3)",
            {"x": "float32[t,2,4]", **LSTM},
            ((1,), (2, 1), 2),
        ),
        ("y = Softmax(Reshape(x, [1, -1]), axis=1)", {"x": "float32[1,2,4]"}, ((0,), (0,), 1)),
        ("y = Reshape(x, [1, 4]) @ W", {"x": "float32[n,2,2]"}, ((0,), (0,), 1)),
        ("y = Reshape(x, [3, 4]) @ W", {"x": "float32[n,2,2]"}, ((0,), (0,), 3)),
        ("y = x @ W + B", {"x": "float32[3,4]", "B": np.ones((3, 4), "f4")}, ((0,), (0,), 3)),
        ("y = x @ z", {"x": "float32[4,4]", "z": "float32[4,4]"}, ((0, None), (0,), 4)),
        (
            "y = x @ W * k; y1 = s + y",
            {"x": "float32[1,4]", "s": "float32[2,1,4]", "k": "float32[]"},
            ((0, 1, None), (0, 1), 1),
        ),
    ],
)
def test_the_axes(text, tensors, expected):
    assert found(model(text, **{"W": W, **tensors})) == expected


@pytest.mark.parametrize(
    ("text", "declared", "reason"),
    [
        ("m = ReduceMean(x, [0]); y = x - m", "n,4", "'m' (ReduceMean) mixes the rows"),
        ("y, y1, y2 = DynamicQuantizeLinear(x)", "n,4", "(DynamicQuantizeLinear) mixes the rows"),
        ("y = x @ Transpose(x)", "n,4", "'y' (MatMul) mixes"),
        ("y = ScatterElements(x, [[1]], [[9.0]], axis=1)", "n,4", "(ScatterElements) mixes"),
        ("y = MeanVarianceNormalization(x)", "n,4,2,2", "(MeanVarianceNormalization) mixes"),
        ("y = CumSum(x, 0)", "n,4", "(CumSum) mixes"),
        ("y = Slice(x, [1], [99], [0])", "n,4", "(Slice)"),
        ("y = Slice(x, [-1], [-99], [0], [-1])", "n,4", "(Slice)"),
        ("y = Reshape(x, [4, -1])", "n,4", "(Reshape) mixes"),
        ("y = Reshape(x, [-1])", "n,4", "output 'y' merges"),
        ("y = Reshape(Transpose(x), Shape(x))", "n,4", "(Reshape) mixes"),
        ("y = x / Cast(Size(x), to=FLOAT)", "n,4", "depends on the size of the batch"),
        ("y = x + RandomNormal(shape=[4])", "n,4", "(RandomNormal) runs in Python"),
        ("y = Compress(x, Greater(Gather(x, 0, axis=1), 0.0), axis=0)", "n,4", "(Compress)"),
        ("y = Range(0, Gather(Shape(x), 0), 1)", "n,4", "output 'y' holds the rows' numbers"),
        (BY_ROW.format("rows * 0, rows"), "n,4", "uses the rows' numbers"),
        ("y = Neg(x)", "n,n", "input 'x' has the batch's size on several axes"),
        ("y = x + W", "4,4", "'y' (Add) mixes the rows, or treats them differently"),
        ("y = Reshape(Neg(x), [4])", "1,4", "output 'y' merges"),
        ("y = Neg(x)", "4", "no input has an axis"),
    ],
)
def test_what_blocks_it(text, declared, reason):
    assert reason in found(model(text, x=f"float32[{declared}]", W=W))


@pytest.mark.parametrize(
    ("condition", "otherwise", "expected"),
    [
        ("Identity(c)", "Abs(x)", ((0, None), (0,), None)),
        ("Identity(c)", "Softmax<axis = 0>(x)", "mixes the rows"),
        ("Less(top, top)", "Abs(x)", "mixes the rows"),
    ],
)
def test_a_branch(condition, otherwise, expected):
    result = found(
        parse(f"""(float[n,3] x, bool c) => (float[] y) {{
            top = ReduceMax<keepdims = 0>(x) go = {condition}
            y = If(go) <then_branch = a () => (float[] p) {{ p = Neg(x) }},
                        else_branch = b () => (float[] p) {{ p = {otherwise} }}> }}""")
    )
    assert expected in result if isinstance(expected, str) else result == expected


@settings(max_examples=400)
@given(graphs(exact=True) | tangles())
def test_in_random_graphs_the_results_follow_the_rows(graph):
    names = tuple(f"y{i}" for i in range(len(graph.outputs)))
    if isinstance(batching := infer_batching(Module(graph, names)), str):
        return

    def picked(arrays, axes):
        size = batching.fixed or 3
        order = np.array([2, 2, 0])[: batching.fixed] % size
        return [
            x if axis is None else x.take(order, axis) for x, axis in zip(arrays, axes, strict=True)
        ]

    inputs = inputs_for(graph)
    expected = picked(run(graph, inputs), batching.outputs)
    for result, wanted in zip(run(graph, picked(inputs, batching.inputs)), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5, strict=True)
