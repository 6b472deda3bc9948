"""The backend's own ops on int8 and bfloat16."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plait import ops
from plait.backends.cpu.dsl.packed import BFLOAT
from plait.ir import F32, I32, Needs, Op, TensorType


@dataclass(frozen=True)
class LowPrecision(Op):
    """An op whose kernel reads int8 or bfloat16, and sums in 32 bits.

    Its weights are constant, and floats among them are rounded as they are packed. A
    convolution's third input is what its padding holds.
    """

    inner: ops.MatMul | ops.Conv | ops.AveragePool

    def infer(self, need: Needs, x: TensorType, *rest: TensorType) -> TensorType:
        floats = (TensorType(F32, each.shape) for each in (x, *rest[:1]))
        (result,) = self.inner.result_types(need, *floats)
        return TensorType(I32 if rest and x.dtype != BFLOAT else F32, result.shape)


class ToBfloat(Op):
    def infer(self, need: Needs, x: TensorType) -> TensorType:
        return TensorType(BFLOAT, x.shape)


class QuantiseRows(Op):
    """uint8 levels, and for each row the step between them and the value of level zero."""

    def infer(self, need: Needs, x: TensorType) -> tuple[TensorType, ...]:
        per_row = TensorType(F32, (*x.shape[:-1], 1))
        return TensorType(np.dtype(np.uint8), x.shape), per_row, per_row
