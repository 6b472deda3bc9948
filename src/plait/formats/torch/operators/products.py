"""Matrix products."""

from __future__ import annotations

from plait import ops
from plait.formats.torch.registry import Call, lowers
from plait.ir import Value


@lowers("mm.default", "bmm.default")
def matmul(c: Call, x: Value, y: Value) -> Value:
    return c.b.apply(ops.MatMul(), x, y)
