"""Views, copies and generators. Values have no strides, so a view and its copy are alike.

Arguments that only describe the result are ignored, since PyTorch has worked out its type.
"""

from __future__ import annotations

from collections.abc import Sequence

from plait.frontends.common.movement import expanded, flipped
from plait.frontends.common.positions import positions
from plait.frontends.torch.operators.operands import Operand, Scalar, axis_of, decline_if
from plait.frontends.torch.registry import AtenCall, lowers
from plait.ir import F64, I64, Dim, Value, elements
from plait.ops.conversion import BitCast

_RECURRENT = {f"aten.{name}.input" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


@lowers("clone.default", "alias.default", "detach.default", "_to_copy.default")
@lowers("lift_fresh_copy.default", "lift_fresh.default", "scalar_tensor.default")
def converted(c: AtenCall, x: Operand, **placement: object) -> Value:
    return c.operand(x)


@lowers("copy.default")
def copy(c: AtenCall, x: Value, source: Operand, non_blocking: bool = False) -> Value:
    return expanded(c.b, c.operand(source), x.shape)


@lowers("view.default", "view_copy.default", "_unsafe_view.default")
@lowers("squeeze.default", "squeeze.dims")
def view(c: AtenCall, x: Value, description: object = None) -> Value:
    return c.b.reshape(x, c.shape)


@lowers("unsqueeze.default")
def unsqueeze(c: AtenCall, x: Value, dim: int) -> Value:
    return c.b.reshape(c.b.unsqueeze(x, axis_of(c.b, dim, x.rank + 1)), c.shape)


@lowers("squeeze.dim")
def squeeze(c: AtenCall, x: Value, dim: int) -> Value:
    """PyTorch unrolls a recurrent layer into slices of its time axis, and squeezes each."""
    if len(c.shape) == x.rank:
        return x
    is_step = any(origin.target in _RECURRENT for origin in c.node.meta.get("from_node", ()))
    return c.b.reshape(c.b.squeeze(x, axis_of(c.b, dim, x.rank), drops_time=is_step), c.shape)


@lowers("view.dtype")
def view_bits(c: AtenCall, x: Value, dtype: object) -> Value:
    decline_if(x.dtype.itemsize != c.dtype.itemsize, "its types differ in width")
    return x if x.dtype == c.dtype else c.b.apply(BitCast(c.dtype), x)


@lowers("permute.default", "permute_copy.default")
def permute(c: AtenCall, x: Value, order: Sequence[int]) -> Value:
    return c.b.transpose(x, (axis_of(c.b, dim, x.rank) for dim in order))


@lowers("expand.default")
def expand(c: AtenCall, x: Value, size: Sequence[Dim], *, implicit: bool = False) -> Value:
    return expanded(c.b, x, c.shape)


@lowers("repeat.default")
def repeat(c: AtenCall, x: Value, counts: Sequence[Dim]) -> Value:
    b, sizes = c.b, (1,) * (len(counts) - x.rank) + x.shape
    source: list[Dim] = []
    copies: list[Dim] = []
    for count, size in zip(counts, sizes, strict=True):
        source += [size] if count == 1 else [1, size]
        copies += [size] if count == 1 else [count, size]
    return b.reshape(expanded(b, b.reshape(x, source), copies), c.shape)


@lowers("flip.default")
def flip(c: AtenCall, x: Value, axes: Sequence[int]) -> Value:
    for axis in (axis_of(c.b, dim, x.rank) for dim in axes if x.rank):
        x = flipped(c.b, x, axis)
    return x


def _heights(c: AtenCall, diagonal: Dim) -> Value:
    """How far each element of the result's matrices lies above a diagonal."""
    b, (rows, columns) = c.b, c.shape[-2:]
    return positions(b, columns) - (positions(b, rows, 0, 2) + b.extents(diagonal))


@lowers("tril.default")
def lower_triangle(c: AtenCall, x: Value, diagonal: Dim = 0) -> Value:
    return c.b.where(_heights(c, diagonal) <= 0, x, 0)


@lowers("triu.default")
def upper_triangle(c: AtenCall, x: Value, diagonal: Dim = 0) -> Value:
    return c.b.where(_heights(c, diagonal) >= 0, x, 0)


@lowers("full.default", "full_like.default", "fill.Scalar", "fill.Tensor")
def full(c: AtenCall, description: object, fill: Operand, **placement: object) -> Value:
    return expanded(c.b, c.operand(fill), c.shape)


@lowers("empty.memory_format", "empty_like.default", "empty_permuted.default")
@lowers("empty_strided.default")
def empty(c: AtenCall, *description: object, **placement: object) -> Value:
    return full(c, description, 0)


@lowers("arange.start", "arange.start_step")
def arange(c: AtenCall, start: Scalar, end: Scalar, step: Scalar = 1, **placement: object) -> Value:
    b, is_real = c.b, elements.kind(c.dtype) == "f"
    reals = [n for n in (start, end, step) if isinstance(n, float)]
    is_whole = all(n.is_integer() for n in reals)
    decline_if(not is_real and not is_whole, "it counts in integers with fractional bounds")
    dtype = F64 if reals and is_real else I64
    y = b.cast(positions(b, c.shape[0]), dtype)
    y = y if step == 1 else y * c.operand(step, dtype)
    return c.operand(y if start == 0 else y + c.operand(start, dtype))


@lowers("arange.default")
def arange_from_zero(c: AtenCall, end: Scalar, **placement: object) -> Value:
    return arange(c, 0, end)
