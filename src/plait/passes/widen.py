"""Rules that confine narrow types to storage, so that no kernel needs to compute in one.

An op on float16 or bfloat16 means the op on float32, with its result rounded once. The casts that
say so are element-wise, so they fuse into the loops on either side.
"""

from __future__ import annotations

from plait import ops
from plait.ir import Op, Value, elements
from plait.ops import Builder
from plait.ops.conversion import Widen, widened
from plait.ops.kv_cache import PagedAttention
from plait.passes.patterns import op, var
from plait.passes.rewrite import rule

x = var("x")


@rule(op(ops.Cast, x))
def widen_before_cast(b: Builder, root: Value, x: Value) -> Value | None:
    return b.cast(widened(b, x), root.dtype) if elements.is_narrow(x.dtype) else None


@rule(op(ops.Cast, op(Widen, x)))
def drop_round_trip(b: Builder, x: Value) -> Value:
    # The engine declines unless the cast is back to the type of x.
    return x


@rule(op(Op))
def compute_in_float32(b: Builder, root: Value) -> Value | None:
    return in_float32(b, root)


def in_float32(b: Builder, root: Value) -> Value | None:
    """None unless its op computes on float16."""
    assert root.node
    computation, inputs = root.node.op, root.node.inputs
    if not any(elements.is_half(value.dtype) for value in inputs) or not _computes(computation):
        return None
    wide = (widened(b, value) if elements.is_half(value.dtype) else value for value in inputs)
    return b.cast(b.apply(computation, *wide), root.dtype)


def _computes(candidate: Op) -> bool:
    if isinstance(candidate, ops.Primitive):
        return not candidate.reads_bits and not isinstance(candidate, Widen)
    # A cache is only read in part, and is widened as it is.
    return isinstance(candidate, ops.Composite) and not isinstance(candidate, PagedAttention)


RULES = (widen_before_cast, drop_round_trip, compute_in_float32)
