"""Matrix products."""

from __future__ import annotations

from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators.fused import activated, biased
from plait.frontends.tflite.registry import plain
from plait.ir import Shape, Value, dims
from plait.support.errors import UnsupportedError


def dense_operands(op: Operation) -> tuple[Value, Value, Shape]:
    """Of FULLY_CONNECTED: the input [..., rows, k], the weights [k, n], and the result's shape."""
    b, x, weights = op.b, op.input(0), op.input(1, 2)
    if op.options.weights_format:
        raise UnsupportedError("shuffled weights are not supported")
    if op.options.quant_spec:
        raise UnsupportedError("a quant_spec, as for activations of 4 bits, is not supported")
    units, depth = weights.shape
    b.need.at_most(1, depth, "expected weights with at least {} column, found {}")
    if op.options.keep_num_dims:
        b.need.that(x.rank > 0, "its input is a scalar")
        b.need.equal(depth, x.shape[-1], "expected {} features, found {}")
        shape = (*x.shape[:-1], units)
    else:
        shape = (x.type.size // depth, units)
    rows = shape[:-1] or (dims.product(shape[:-1]),)
    return b.reshape(x, (*rows, depth)), b.transpose_matrices(weights), shape


def batch_operands(op: Operation) -> tuple[Value, Value]:
    """Of BATCH_MATMUL: [..., m, k] and [..., k, n]."""
    b, x, y = op.b, op.input(0), op.input(1)
    b.need.that(min(x.rank, y.rank) >= 2, f"expected matrices, found {x.type} and {y.type}")
    return (
        b.transpose_matrices(x) if op.options.adj_x else x,
        b.transpose_matrices(y) if op.options.adj_y else y,
    )


@plain("FULLY_CONNECTED")
def fully_connected(op: Operation) -> Value:
    b, (x, weights, shape) = op.b, dense_operands(op)
    b.need.kind("f", x.type, weights.type)
    y = biased(b, x @ weights, op.optional(2))
    return b.reshape(activated(op, y), shape)


@plain("BATCH_MATMUL")
def batch_matmul(op: Operation) -> Value:
    x, y = batch_operands(op)
    op.b.need.kind("f", x.type, y.type)
    return x @ y
