"""Products that `precision` leaves alone."""

from __future__ import annotations

from dataclasses import dataclass

from plait.ir import Value
from plait.ops.builder import Builder
from plait.ops.composites import Composite
from plait.ops.matmul import MatMul
from plait.ops.window import Conv


@dataclass(frozen=True)
class Precise(Composite):
    """A product that stands for another operator, such as a Fourier transform.

    With its operands rounded, the loudest frequency's error would drown the quiet ones.
    """

    product: MatMul | Conv

    def decompose(self, b: Builder, x: Value, basis: Value) -> Value:
        return b.apply(self.product, x, basis)
