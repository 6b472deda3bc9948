"""Gives each token its own position, in an export that takes it from the length of the past.

There one position serves the whole batch. So what is computed from it, such as the rotary
embedding's angles, gains a leading axis of tokens, until it is broadcast against the batch.
"""

from __future__ import annotations

from collections.abc import Sequence

from plait import ops
from plait.ir import Node, Value, dims
from plait.ops import Builder
from plait.ops.decoder_step import PAST, TOKENS


def is_lifted(before: Value, after: Value) -> bool:
    return after.rank > before.rank


def position_in(b: Builder, node: Node, positions: Value) -> Value | None:
    """If the node is the length of the past, give or take a constant."""
    if not isinstance(node.op, ops.Extents) or node.output.type.size != 1:
        return None
    if not isinstance(offset := node.op.evaluate().item() - PAST, int):
        return None
    return b.cast(b.reshape(positions + offset, (TOKENS, *node.output.shape)), node.output.dtype)


def lifted(b: Builder, node: Node, inputs: Sequence[Value]) -> Value | None:
    """The node's result, where some of its inputs have the new axis. None if there is no rule."""
    op, shape, pairs = node.op, node.output.shape, list(zip(node.inputs, inputs, strict=True))
    meets_batch = shape[:1] == (TOKENS,)
    if any(map(dims.symbols, shape[meets_batch:])):
        return None
    whole = shape if meets_batch else (TOKENS, *shape)

    def aligned(before: Value, after: Value) -> Value:
        padded = (1,) * (len(whole) - before.rank) + before.shape
        return b.reshape(after, (TOKENS, *padded[1:])) if is_lifted(before, after) else after

    match op:
        case ops.Expand():
            return b.apply(ops.Expand(whole), aligned(*pairs[0]))
        case ops.Elementwise() | ops.MatMul():
            return b.apply(op, *(aligned(*pair) for pair in pairs))
        case _ if meets_batch:
            return None
        case ops.Reshape():
            return b.reshape(inputs[0], whole)
        case ops.Transpose(order):
            return b.transpose(inputs[0], (0, *(axis + 1 for axis in order)))
        case ops.Concat(axis) if all(is_lifted(*pair) for pair in pairs):
            return b.apply(ops.Concat(axis + 1), *inputs)
        case ops.Gather(0) if not is_lifted(*pairs[0]):
            return b.apply(op, *inputs)
    return None
