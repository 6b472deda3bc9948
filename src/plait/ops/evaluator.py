"""Works out weights at load with the same code that would build their graph."""

from __future__ import annotations

import sys

from plait.ir import Op, Value
from plait.ops.builder import Builder


class Evaluator(Builder):
    """Folds constants of any size at once, and takes the intermediate ones with it when it goes."""

    def apply(self, op: Op, *inputs: Value) -> Value:
        (result,) = op.result_types(self.need, *(value.type for value in inputs))
        return self.fold(op, inputs, result, sys.maxsize) or super().apply(op, *inputs)


def builder_for(b: Builder, *weights: Value | None) -> Builder:
    """An `Evaluator` if those that are present are constants, and otherwise `b`."""
    if any(part.data is None for part in weights if part):
        return b
    work = Evaluator()
    work.sources = b.sources
    return work
