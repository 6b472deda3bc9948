"""Running totals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import numpy as np

from plait.ir import Array, Needs, TensorType
from plait.ops.elementwise import Add, Mul
from plait.ops.primitive import Primitive


@dataclass(frozen=True)
class Cumulative(Primitive):
    """Each element combined with all those before it along an axis, in order."""

    axis: int
    combine: Add | Mul

    def infer(self, need: Needs, x: TensorType) -> TensorType:
        need.kind("iuf", x)
        need.axis(self.axis, x.rank)
        return x

    def evaluate(self, x: Array) -> Array:
        return cast(np.ufunc, type(self.combine).function).accumulate(x, self.axis, x.dtype)
