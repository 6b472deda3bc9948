"""The verifier catches what a faulty pass could build."""

import pytest

from plait import ModelError, ops
from plait.ir import F32, I64, Graph, Node, Source, TensorType, Value, verify

x = Value(TensorType(F32, (2, 3)), name="x")
stranger = Value(x.type, name="stranger")


@pytest.mark.parametrize(
    ("op", "operand", "result", "message"),
    [
        (ops.Exp(), stranger, x.type, "stranger.* is not defined"),
        (ops.Exp(), x, TensorType(I64, (2, 3)), r"gives float32\[2, 3\], not int64"),
        (ops.Transpose((1, 0)), x, x.type, r"gives float32\[3, 2\]"),
        (ops.Not(), x, x.type, "expected boolean elements"),
    ],
)
def test_a_faulty_node_is_named(op, operand, result, message):
    node = Node(op, (operand,), [result], (Source("culprit", "Op"),))
    with pytest.raises(ModelError, match=f"'culprit'.*{message}"):
        verify(Graph((x,), node.outputs))


def test_an_undefined_output_is_refused():
    with pytest.raises(ModelError, match="is not defined"):
        verify(Graph((x,), (stranger,)))
