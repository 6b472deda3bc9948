"""Primitives: the ops whose meaning is given directly, in NumPy."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from plait.ir import Array, Op, TensorType, elements


class Primitive(Op):
    # Whether `evaluate` takes narrow types as they are. Otherwise they are widened for it, and its
    # result is rounded once.
    reads_bits: ClassVar[bool] = False

    @abstractmethod
    def evaluate(self, *inputs: Any, **kwargs: Any) -> Any:
        """The result on arrays. Any dimensions among the attributes are numbers by now."""

    def track(self, *inputs: Array) -> Array | None:
        """The result on arrays of symbolic dimensions, if that is again such an array."""
        return None

    def run(self, result: TensorType, *inputs: Array) -> Array:
        """`evaluate`, with IEEE special values left to speak for themselves."""
        with np.errstate(all="ignore"):
            if not self.reads_bits:
                inputs = tuple(x.astype(elements.wide(x.dtype), copy=False) for x in inputs)
            return np.asarray(self.evaluate(*inputs)).astype(result.dtype, copy=False)


class Movement(Primitive):
    """An op that moves elements without looking at them, and so moves dimensions as well."""

    reads_bits = True

    def track(self, *inputs: Array) -> Array | None:
        return np.asarray(self.evaluate(*inputs), dtype=object)
