"""A layer's weights as [outputs, inputs], in the form in which they stay in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from plait import ops
from plait.ir import F32, Array, TensorType, Value
from plait.ops.encodings import HALF, Encoding


@dataclass(frozen=True, eq=False)
class Matrix:
    """`stored` is floats, or with an `encoding` each row's bytes."""

    stored: Array
    encoding: Encoding | None = None

    @property
    def shape(self) -> tuple[int, int]:
        rows, width = self.stored.shape
        if self.encoding:
            return rows, width // self.encoding.size * self.encoding.superblock
        return rows, width

    @property
    def kind(self) -> object:
        """Matrices of one kind can be joined."""
        return self.encoding or self.stored.dtype

    def rows(self, chosen: slice) -> Matrix:
        return replace(self, stored=self.stored[chosen])

    def apply(self, b: ops.Builder, x: Value, *others: Matrix) -> Value:
        """x @ matrix.T, with the results of `others` of its kind beside it, in one GEMM."""
        if self.encoding:
            segments = (segment for each in (self, *others) for segment in each._segments)
            return b.apply(ops.blocks.BlockMatMul(self.encoding), x, *segments)
        rows = np.concatenate([each.stored for each in (self, *others)]) if others else self.stored
        if rows.dtype == F32:
            return x @ b.constant(rows.T)
        return b.apply(ops.blocks.WideningMatMul(rows.dtype), x, b.constant(rows.view(HALF).T))

    def look_up(self, b: ops.Builder, ids: Value) -> Value:
        if self.encoding:
            return b.apply(ops.blocks.BlockGather(self.encoding), ids, *self._segments)
        return b.cast(b.apply(ops.Gather(0), b.constant(self.stored), ids), F32)

    @cached_property
    def _segments(self) -> list[Value]:
        """The same values each time, by which a backend knows tied weights."""
        assert self.encoding
        parts = self.encoding.split(self.stored)
        return [Value(TensorType(part.dtype, part.shape), data=part) for part in parts]
