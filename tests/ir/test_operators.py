"""Python's operators on values."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from plait import ops
from plait.ir import BOOL, F32, TensorType, Value
from plait.ops.control import branch

X, Y = (Value(TensorType(F32, (2, 2)), name=name) for name in "xy")
P, Q = (Value(TensorType(BOOL, ()), name=name) for name in "pq")


@pytest.mark.parametrize(
    ("formula", "op", "operands"),
    [
        (lambda: X + Y, ops.Add(), (X, Y)),
        (lambda: 1 - X, ops.Sub(), (1, X)),
        (lambda: np.float32(2) * X, ops.Mul(), (2, X)),
        (lambda: 1 / X, ops.Div(), (1, X)),
        (lambda: -X, ops.Neg(), (X,)),
        (lambda: X @ Y, ops.MatMul(), (X, Y)),
        (lambda: X < 0, ops.Less(), (X, 0)),
        (lambda: X > Y, ops.Less(), (Y, X)),
        (lambda: X <= Y, ops.LessEqual(), (X, Y)),
        (lambda: X >= 0, ops.LessEqual(), (0, X)),
        (lambda: P & Q, ops.And(), (P, Q)),
        (lambda: P | Q, ops.Or(), (P, Q)),
        (lambda: ~P, ops.Not(), (P,)),
    ],
)
def test_an_operator_builds_its_op(formula, op, operands):
    with (b := ops.Builder()).active():
        assert formula() is b.elementwise(op, *operands)


def test_a_region_builds_its_own_formulas():
    with (b := ops.Builder()).active():
        (chosen,) = branch(b, P, lambda _: [X + Y], lambda _: [X - Y])
        graph = b.graph([P, X, Y], [-chosen])
    assert [node.op.name for node in graph.nodes] == ["If", "Neg"]
    assert [node.op.name for node in graph.all_nodes()] == ["If", "Add", "Sub", "Neg"]


def test_a_builder_is_active_only_in_its_block_and_on_its_thread():
    with ops.Builder().active(), ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(lambda: X + Y).exception(), RuntimeError)
    with pytest.raises(RuntimeError, match=r"b\.active\(\)"):
        X + Y
