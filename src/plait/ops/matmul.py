"""The matrix product."""

from __future__ import annotations

from typing import Any

from plait.ir import Array, Needs, TensorType
from plait.ops.primitive import Primitive


class MatMul(Primitive):
    """[..., m, k] by [..., k, n], with the leading axes broadcast."""

    def infer(self, need: Needs, a: TensorType, b: TensorType) -> TensorType:
        need.kind("iuf", a, b)
        need.that(min(a.rank, b.rank) >= 2, f"expected matrices, found {a} and {b}")
        need.equal(a.shape[-1], b.shape[-2], "the inner sizes of a product differ: {} and {}")
        batch = need.broadcast(a.shape[:-2], b.shape[:-2])
        return a.with_shape((*batch, a.shape[-2], b.shape[-1]))

    def evaluate(self, a: Array, b: Array) -> Any:
        return a @ b
