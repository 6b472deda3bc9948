"""Reductions. The reduced axes stay, with size one; dropping them is a reshape."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from plait.ir import Array, DType, Needs, TensorType, elements
from plait.ops.primitive import Primitive


def lowest(dtype: DType) -> float:
    return -math.inf if elements.kind(dtype) == "f" else elements.integer_range(dtype)[0]


def highest(dtype: DType) -> float:
    return math.inf if elements.kind(dtype) == "f" else elements.integer_range(dtype)[1]


@dataclass(frozen=True)
class Reduce(Primitive):
    axes: tuple[int, ...]
    kinds: ClassVar[str] = "iuf"

    def infer(self, need: Needs, x: TensorType) -> TensorType:
        need.kind(self.kinds, x)
        for axis in self.axes:
            need.axis(axis, x.rank)
        return x.with_shape(tuple(1 if i in self.axes else n for i, n in enumerate(x.shape)))


class ReduceSum(Reduce):
    def evaluate(self, x: Array) -> Any:
        return x.sum(self.axes, np.float64 if x.dtype.kind == "f" else x.dtype, keepdims=True)

    def track(self, *inputs: Array) -> Array | None:
        return np.asarray(self.evaluate(*inputs), dtype=object)


class ReduceProd(Reduce):
    def evaluate(self, x: Array) -> Any:
        return x.prod(self.axes, np.float64 if x.dtype.kind == "f" else x.dtype, keepdims=True)

    def track(self, *inputs: Array) -> Array | None:
        return np.asarray(self.evaluate(*inputs), dtype=object)


class ReduceMean(Reduce):
    kinds = "f"

    def evaluate(self, x: Array) -> Any:
        count = math.prod(x.shape[axis] for axis in self.axes)
        return x.sum(self.axes, np.float64, keepdims=True) / np.float64(count)


class ReduceMax(Reduce):
    def evaluate(self, x: Array) -> Any:
        return x.max(self.axes, keepdims=True, initial=lowest(x.dtype))


class ReduceMin(Reduce):
    def evaluate(self, x: Array) -> Any:
        return x.min(self.axes, keepdims=True, initial=highest(x.dtype))
