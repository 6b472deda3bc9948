"""Ops that turn dimensions into data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plait.ir import I64, Array, Dim, DType, Needs, Shape, TensorType, dims
from plait.ops.primitive import Primitive


@dataclass(frozen=True)
class Extents(Primitive):
    """A small integer tensor whose elements are dimensions: a constant, once a call binds them."""

    elements: Shape
    shape: tuple[int, ...]
    dtype: DType = I64

    def infer(self, need: Needs) -> TensorType:
        limits = np.iinfo(self.dtype)
        for element in self.elements:
            # Arithmetic on dimensions is exact, so it must not be used where integers would wrap.
            if self.dtype != I64 or dims.symbol_name(element) is None:
                need.at_most(element, limits.max, "a computed size of {} is more than {}")
                need.at_most(limits.min, element, "expected a size of at least {}, found {}")
        return TensorType(self.dtype, self.shape)

    def evaluate(self) -> Array:
        return np.array(self.elements, dtype=object).reshape(self.shape)


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, ..., count - 1."""

    count: Dim

    def infer(self, need: Needs) -> TensorType:
        return TensorType(I64, (self.count,))

    def evaluate(self) -> Array:
        return np.arange(dims.known((self.count,))[0])
