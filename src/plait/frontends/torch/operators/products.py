"""Matrix products and attention."""

from __future__ import annotations

from plait import ops
from plait.frontends.common.attention import grouped_heads, scaled_queries
from plait.frontends.common.movement import expanded
from plait.frontends.common.positions import positions
from plait.frontends.torch.operators.operands import Scalar, decline_if, scaled, working
from plait.frontends.torch.registry import AtenCall, lowers
from plait.ir import BOOL, I64, Value
from plait.ops import Builder


@lowers("mm.default", "bmm.default")
def matmul(c: AtenCall, x: Value, y: Value) -> Value:
    return x @ y


@lowers("addmm.default", "baddbmm.default")
def add_matmul(
    c: AtenCall, bias: Value, x: Value, y: Value, *, beta: Scalar = 1, alpha: Scalar = 1
) -> Value:
    total = scaled(c, working(c, x) @ working(c, y), alpha)
    if alpha == 0:  # As in BLAS, not even a NaN in the product counts.
        total = expanded(c.b, c.b.constant(0, total.dtype), total.shape)
    if beta != 0:  # Otherwise not even a NaN in the bias counts.
        total = total + scaled(c, working(c, bias), beta)
    return c.operand(total)


@lowers("addmv.default")
def add_matrix_by_vector(
    c: AtenCall, bias: Value, x: Value, y: Value, *, beta: Scalar = 1, alpha: Scalar = 1
) -> Value:
    row, matrix = c.b.reshape(y, (1, *y.shape)), c.b.transpose_matrices(x)
    return c.b.reshape(add_matmul(c, bias, row, matrix, beta=beta, alpha=alpha), c.shape)


@lowers("linear.default")
def linear(c: AtenCall, x: Value, weight: Value, bias: Value | None = None) -> Value:
    b = c.b
    rows, weight = (
        b.reshape(working(c, each), (1, *each.shape) if each.rank == 1 else each.shape)
        for each in (x, weight)
    )
    y = b.reshape(rows @ b.transpose_matrices(weight), c.shape)
    return c.operand(y + working(c, bias) if bias else y)


@lowers("scaled_dot_product_attention.default")
def attention(
    c: AtenCall,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    decline_if(dropout_p, "its dropout is random")
    b = c.b
    q, k, v = (working(c, each) for each in (q, k, v))
    limits: list[Value] = []
    if is_causal:
        limits += b.constant(0, I64), positions(b, q.shape[-2], 0, 2) + 1
    if attn_mask:
        limits.append(attn_mask if attn_mask.dtype == BOOL else b.cast(attn_mask, q.dtype))
    limits = [b.reshape(x, (1,) * (q.rank - x.rank) + x.shape) for x in limits]
    q, scale = scaled_queries(b, q, scale)
    if enable_gqa and not q.shape[-3] == k.shape[-3] == v.shape[-3]:
        decline_if(k.shape[-3] != v.shape[-3], "its keys and values differ in their heads")
        q, k, v, *limits = (_grouped(b, each, k) for each in (q, k, v, *limits))
    op = ops.Attention(scale, zero_blind=bool(attn_mask), bounded=is_causal)
    y = b.apply(op, q, k, v, *limits)
    return c.operand(b.reshape(y, c.shape))


def _grouped(b: Builder, x: Value, keys: Value) -> Value:
    if x.rank < 3:
        return x
    groups = 1 if x.shape[-3] == 1 else keys.shape[-3]
    return grouped_heads(b, x, groups, x.shape[-3] // groups)


@lowers("_scaled_dot_product_flash_attention_for_cpu.default")
def flash_attention(
    c: AtenCall,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value | None]:
    y = attention(c, q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True)
    return [y, None]
