"""Which nodes OpenVINO's CPU plugin computes as the IR defines them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from plait import ops
from plait.backends.delegates.export import operators
from plait.backends.delegates.openvino.integers import WIDE, limit, magnitude
from plait.ir import BOOL, F32, Node, Value
from plait.ops.blocks import PackedMatMul
from plait.ops.cumulative import Cumulative
from plait.ops.elementwise import Mod, Xor
from plait.ops.indexing import GatherElements, Scatter
from plait.ops.quantise import Dequantise, Quantise
from plait.ops.resize import Resample
from plait.ops.selection import ArgExtreme, ArgSort, NonZero
from plait.ops.window import ConvTranspose

_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
_TYPES = (F32, BOOL, *WIDE, *_BYTES)
_MOST_AXES = 6

_MOVES = ops.Movement | ops.Gather | ops.GatherND | GatherElements | Resample | ops.Where
# Its arithmetic on bytes saturates, where the IR's wraps around.
_ON_BYTES = (
    _MOVES | ops.Cast | ops.Predicate | ops.Min | ops.Max | ops.MaxPool | Quantise | Dequantise
)
# Those whose results `integers` can bound.
_TO_INTEGERS = (
    _MOVES | ops.Cast | ops.Extents | ops.Iota | Scatter | ArgExtreme | ArgSort | NonZero
    | ops.Add | ops.Sub | ops.Mul | ops.Div | Mod | ops.Neg | ops.Abs | ops.Min | ops.Max
    | ops.And | ops.Or | Xor | ops.ReduceSum | ops.ReduceMin | ops.ReduceMax | Cumulative
)  # fmt: skip


def refusal(node: Node) -> str | None:
    if node.op.regions:
        return "left to the host"
    if isinstance(node.op, PackedMatMul) and all(x.data is not None for x in node.inputs[1:]):
        return None  # Its weights reach OpenVINO as floats.
    written = operators(node)
    if isinstance(written, str):
        return written
    tensors = (x for each in written for x in each.inputs + each.outputs if x)
    dtypes = [value.dtype for value in node.inputs + node.outputs]
    for dtype in (*dtypes, *(tensor.dtype for tensor in tensors)):
        if dtype not in _TYPES:
            return f"it would compute {dtype} in another type"
    if any(0 in value.shape for value in node.inputs + node.outputs):
        return "it mishandles empty tensors"
    return _integer_refusal(node) or _op_refusal(node)


def runs_whole(node: Node) -> bool:
    """Whether a composite stays whole. It adds a zero point before it rounds a tie to even."""
    if isinstance(node.op, ops.Attention):
        return node.op.is_plain  # The bounds are integers, whose range must be checked.
    if not isinstance(node.op, Quantise):
        return True
    zero = node.inputs[2].data
    return zero is not None and not (zero % 2).any()


def _integer_refusal(node: Node) -> str | None:
    op, result = node.op, node.output.dtype
    for value in node.inputs + node.outputs:
        if value.dtype in _BYTES and not isinstance(op, _ON_BYTES):
            return f"its {op.name} is not exact on {value.dtype}"
        if value.dtype in WIDE and value.data is not None and magnitude(value.data) > limit(node):
            return f"its {op.name} is not exact on integers beyond {limit(node):,}"
    if isinstance(op, ops.Cast) and result.kind in "iu":
        source = node.inputs[0].dtype
        if not (np.can_cast(source, result) or (source in WIDE and result in WIDE)):
            return f"its Cast from {source} to {result} is not exact"
    multiplies = isinstance(op, Scatter) and isinstance(op.combine, ops.Mul)
    if result in WIDE and (multiplies or not isinstance(op, _TO_INTEGERS)):
        return f"its {op.name} is not exact on {result}"
    return None


def _op_refusal(node: Node) -> str | None:
    floats = node.output.dtype == F32
    match node.op, node.inputs:
        case _ if _has_too_many_axes(node):
            return f"past {_MOST_AXES} axes, it takes only fixed shapes"
        case Mod(), _ if floats:
            return "its remainder of floats is not exact"
        case ArgSort(), _:
            return "it does not keep equal elements in order"
        case ops.Pad(), [_, fill] if fill.data is None:
            return "it pads only with a constant"
        case ops.Conv() | ConvTranspose(), [_, filters] if not _is_static(filters):
            return "it takes only filters of a fixed shape"
        case GatherElements(axis), [x, indices] if _is_cut(x, indices, axis):
            return "it drops the slices before a GatherElements"
        case ops.Attention(), [q, k, v, *masks] if _is_stretched(node.output, q, k, v, masks):
            return "its attention does not broadcast the scores"
    return None


def _has_too_many_axes(node: Node) -> bool:
    """Element-wise kernels for open shapes are shared, whatever rank they were made for."""
    if isinstance(node.op, ops.Reshape | ops.Transpose):
        return False
    most = _MOST_AXES - isinstance(node.op, Resample)  # Its taps take one.
    return any(x.rank > most and not _is_static(x) for x in node.inputs + node.outputs)


def _is_static(value: Value) -> bool:
    return all(isinstance(size, int) for size in value.shape)


def _is_cut(x: Value, indices: Value, axis: int) -> bool:
    sizes = enumerate(zip(x.shape, indices.shape, strict=True))
    return isinstance(x.op, ops.Slice) or any(a != b for i, (a, b) in sizes if i != axis)


def _is_stretched(y: Value, q: Value, k: Value, v: Value, masks: Sequence[Value]) -> bool:
    """Whether the masks may have rows or columns that the product of queries and keys lacks."""
    return bool(masks) and (q.shape[:-1] != y.shape[:-1] or k.shape[-2] == 1 != v.shape[-2])
