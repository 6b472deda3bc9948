"""Lowers the composites that have kernels. The others are decomposed, and fused again."""

from __future__ import annotations

from plait import ops
from plait.backends.cpu.kernels import attention, normalise
from plait.backends.cpu.lowering.rules import float32_only, lowers
from plait.backends.cpu.lowering.schedule import innermost
from plait.backends.cpu.lowering.shape_fixer import Site
from plait.backends.tensor import Tensor, coalesce
from plait.ir import F32
from plait.ops.composites import LogSoftmax


@lowers(ops.Softmax, LogSoftmax, refusal=float32_only)
def softmax(site: Site, op: ops.Softmax | LogSoftmax, x: Tensor) -> Tensor:
    x = site.s.with_innermost(x, op.axis)
    out = site.s.new(F32, x.shape, order := innermost(x.order, op.axis))
    rows = coalesce([out.transposed(order), x.transposed(order)], 0, x.rank - 1)
    kernel = normalise.log_softmax if isinstance(op, LogSoftmax) else normalise.softmax
    site.s.add(kernel, *rows, pointwise_from=1)
    return out


@lowers(ops.LayerNorm, refusal=float32_only, takes_epilogue=True)
def layer_norm(site: Site, op: ops.LayerNorm, x: Tensor) -> Tensor:
    s, x = site.s, site.s.with_innermost(x, *op.axes)
    order, outer = innermost(x.order, *op.axes), x.rank - len(op.axes)
    result = site.result(order)
    tensors = [t.transposed(order) for t in (result.out, x, *result.operands)]
    tensors = coalesce(tensors, outer, x.rank)
    s.add(
        normalise.layer_norm,
        *coalesce(tensors, 0, outer),
        pointwise_from=1,
        formula=result.formula,
        row_rank=tensors[0].rank - outer,
        epsilon=op.epsilon,
        centred=op.centred,
    )
    return result.out


@lowers(ops.Attention, refusal=float32_only)
def attend(
    site: Site, op: ops.Attention, q: Tensor, keys: Tensor, values: Tensor, *limits: Tensor
) -> Tensor:
    s, shape = site.s, site.value.shape
    q = q.broadcast(shape[:-1] + q.shape[-1:])
    # In the order of the queries, the heads are usually merged again without a copy.
    out = s.new(F32, shape, innermost(q.order, len(shape) - 1))
    *heads, query_count, value_size = out.shape
    key_count, key_size = values.shape[-2], keys.shape[-1]
    widths = [1 if op.bounded and i < 2 else key_count for i in range(len(limits))]
    s.add(
        attention.attention,
        out,
        q.resized(-1, key_size),
        keys.broadcast((*heads, key_count, key_size)),
        values.broadcast((*heads, key_count, value_size)),
        *(x.broadcast((*heads, query_count, n)) for x, n in zip(limits, widths, strict=True)),
        op=op,
    )
    return out
