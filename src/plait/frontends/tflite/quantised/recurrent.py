"""The integer LSTM and SVDF: int8 inputs and weights, with a memory of int16.

Every rounding is the reference kernel's, since the state would gather any difference.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from plait import ops
from plait.frontends.common.movement import pieces
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators.fused import along, biased, clamped
from plait.frontends.tflite.operators.recurrent import (
    in_one_direction,
    over_time,
    state_of,
    svdf_sums,
)
from plait.frontends.tflite.quantised.coding import Coding, looked_up
from plait.frontends.tflite.quantised.fixed_point import Multiplier, divided, scaled
from plait.frontends.tflite.quantised.short_curves import (
    HIGHEST,
    LOWEST,
    logistic_table,
    tanh_table,
)
from plait.frontends.tflite.registry import quantised
from plait.ir import I32, Array, Value
from plait.ops import Builder
from plait.ops.integer import IntegerMatMul
from plait.support.errors import ModelError, UnsupportedError

_INPUT, _FORGET, _CELL, _OUTPUT = range(4)
# Where the operator's inputs are. A group has one for each gate.
_WEIGHTS, _RECURRENT, _BIASES, _NORMS = 1, 5, 12, 20
_PROJECTION, _PROJECTION_BIAS, _HIDDEN_STATE, _CELL_STATE = 16, 17, 18, 19
_PEEPHOLES = {_INPUT: 9, _FORGET: 10, _OUTPUT: 11}

_GATE_WHOLE_BITS = 3
_GATE_SCALE = np.float32(2.0 ** (_GATE_WHOLE_BITS - 15))
_INT8, _INT16 = ("int8",), ("int16",)


@quantised("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(op: Operation) -> Value:
    if getattr(op.options, "kernel_type", 0) or len(op.operator.intermediates) != 5:
        raise UnsupportedError("only the full integer LSTM with int16 gates is supported")
    if op.optional(_NORMS + _FORGET) or getattr(op.options, "diagonal_recurrent_tensors", False):
        raise UnsupportedError("an integer LSTM cannot have layer norms or diagonal weights")
    return in_one_direction(op, _Lstm(op).run)


@quantised("SVDF")
def svdf(op: Operation) -> Value:
    """As in the reference kernel, only the range of the result stands for the activation."""
    b, x, memory = op.b, op.input(0, 2), Coding.of(op.tensor(4), _INT16)
    source, result = Coding.of(op.tensor(0), _INT8), Coding.of(op.result(), _INT8)
    matrix, zero = b.transpose_matrices(op.input(1, 2)), b.constant(0, x.dtype)
    by = Multiplier.of(source.scale * _weight_scale(op, 1) / memory.scale)
    features = scaled(b, b.apply(IntegerMatMul(), x, matrix, source.zero_point(b), zero), by)
    sums = svdf_sums(op, b.cast(_short(b, features), memory.dtype), b.cast(op.input(2, 2), I32))
    by = Multiplier.of(memory.scale * _weight_scale(op, 2, _INT16) / result.scale)
    return result.rescaled(b, sums, by, huge=True)


class _Lstm:
    def __init__(self, op: Operation) -> None:
        self.op = op
        # Without weights of its own, the input gate is one minus the forget gate.
        self.gates = range(_INPUT if op.optional(_WEIGHTS) else _FORGET, 4)
        self.cells = op.input(_WEIGHTS + _OUTPUT, 2).shape[0]
        self.source = Coding.of(op.tensor(0), _INT8)
        self.hidden = Coding.of(op.tensor(_HIDDEN_STATE), _INT8)
        self.unprojected = Coding.of(op.operator.intermediates[4], _INT8)
        self.cell = Coding.of(op.tensor(_CELL_STATE), _INT16)
        exponent = self.cell.exponent
        if exponent is None or not -15 <= exponent <= -9:
            found = f"found {self.cell.scale:g}"
            raise ModelError(
                f"expected a power of two from 2**-15 to 2**-9 as a cell's scale, {found}"
            )
        self.whole_bits = 15 + exponent

    def run(self, x: Value) -> Value:
        op, b = self.op, self.op.b
        width = op.input(_PROJECTION, 2).shape[0] if op.optional(_PROJECTION) else self.cells
        sizes = {_HIDDEN_STATE: width, _CELL_STATE: self.cells}
        state = {index: state_of(op, index, x.shape[1], size) for index, size in sizes.items()}
        biases = b.apply(ops.Concat(0), *(op.input(_BIASES + gate, 1) for gate in self.gates))
        from_inputs = _short(b, self._to_gates(b, x, self.source, _WEIGHTS, biases))
        return over_time(op, from_inputs, state, self._step)

    def _step(self, b: Builder, from_input: Value, hidden: Value, cell: Value) -> list[Value]:
        cell = b.cast(cell, I32)
        sums = _short(b, from_input + self._to_gates(b, hidden, self.hidden, _RECURRENT))
        parts = pieces(b, sums, [self.cells] * len(self.gates), 1)
        totals = dict(zip(self.gates, parts, strict=True))
        forget = self._gate(b, _FORGET, totals[_FORGET], cell)
        if _INPUT in self.gates:
            admit = self._gate(b, _INPUT, totals[_INPUT], cell)
        else:
            admit = HIGHEST - forget
        fresh = admit * _curve(b, tanh_table(_GATE_WHOLE_BITS), totals[_CELL])
        kept = divided(b, forget * cell, 15)
        cell = _short(b, kept + divided(b, fresh, 15 + self.whole_bits))
        cell = _clipped(b, cell, self.op.options.cell_clip, self.cell)
        squashed = _curve(b, tanh_table(self.whole_bits), cell)
        hidden = self._output(b, self._gate(b, _OUTPUT, totals[_OUTPUT], cell) * squashed)
        return [hidden, b.cast(cell, self.cell.dtype)]

    def _to_gates(
        self, b: Builder, x: Value, coding: Coding, first: int, bias: Value | None = None
    ) -> Value:
        """One product for all the gates, whose weights are the inputs from `first` on."""
        op, indices = self.op, [first + gate for gate in self.gates]
        for index in indices:
            b.need.equal(self.cells, op.input(index, 2).shape[0], "expected {} cells, found {}")
        scales = np.array([_weight_scale(op, index) for index in indices])
        ratios = np.repeat(scales * coding.scale / _GATE_SCALE, op.tensor(indices[0]).shape[0])
        weights = op.b.apply(ops.Concat(0), *map(op.input, indices))
        return scaled(b, self._sums(b, x, coding, weights, bias), Multiplier.of(ratios), huge=True)

    def _sums(
        self, b: Builder, x: Value, coding: Coding, weights: Value, bias: Value | None
    ) -> Value:
        # The outer builder keeps the weights' layout out of the loop's body.
        matrix, zero = self.op.b.transpose_matrices(weights), b.constant(0, weights.dtype)
        return biased(b, b.apply(IntegerMatMul(), x, matrix, coding.zero_point(b), zero), bias)

    def _gate(self, b: Builder, gate: int, total: Value, cell: Value) -> Value:
        if peephole := self.op.optional(_PEEPHOLES[gate]):
            step = _weight_scale(self.op, _PEEPHOLES[gate], _INT16) * 2.0 ** (self.whole_bits - 15)
            seen = cell * along(b, b.cast(peephole, I32), cell, 1)
            total = _short(b, total + scaled(b, seen, Multiplier.of(step / _GATE_SCALE)))
        return _curve(b, logistic_table(), total)

    def _output(self, b: Builder, gated: Value) -> Value:
        """From a product with 30 bits below the point."""
        op, inner = self.op, self.unprojected
        if op.optional(_PROJECTION):
            # The kernel negates this zero point, which shows only in where it saturates.
            inner = replace(inner, zero=-inner.zero)
            b.need.that(inner.zero <= inner.highest, "its hidden zero point cannot be -128")
        hidden = inner.rescaled(b, gated, Multiplier.of(np.float32(2.0**-30 / float(inner.scale))))
        if not op.optional(_PROJECTION):
            return hidden
        sums = self._sums(b, hidden, inner, op.input(_PROJECTION), op.optional(_PROJECTION_BIAS))
        by = Multiplier.of(_weight_scale(op, _PROJECTION) * inner.scale / self.hidden.scale)
        hidden = self.hidden.rescaled(b, sums, by, huge=True)
        return _clipped(b, hidden, op.options.proj_clip, Coding.of(op.result(), _INT8))


def _weight_scale(op: Operation, index: int, elements: tuple[str, ...] = _INT8) -> np.float32:
    coding = Coding.of(op.tensor(index), elements)
    if coding.zero:
        raise UnsupportedError(f"input {index} must have a zero point of 0")
    return coding.scale


def _short(b: Builder, x: Value) -> Value:
    return clamped(b, x, LOWEST, HIGHEST)


def _curve(b: Builder, table: Array, x: Value) -> Value:
    return b.cast(looked_up(b, table, x, LOWEST), I32)


def _clipped(b: Builder, x: Value, limit: float, coding: Coding) -> Value:
    """The kernel cuts stored integers, whatever their zero point, and not at all below one step."""
    steps = int(min(float(np.float32(limit) / coding.scale), coding.highest)) if limit > 0 else 0
    return clamped(b, x, -steps, steps) if steps else x
