"""Imports the operators of one subgraph, in order, and follows the state through them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from plait.frontends.common.lowering import lowering_node
from plait.frontends.tflite.contents import Operator, Tensor
from plait.frontends.tflite.context import Context, State, Variable
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.registry import lowering_of
from plait.ir import BOX, Value
from plait.ops import Builder
from plait.support.errors import ModelError, UnsupportedError


class TfliteScope:
    def __init__(self, context: Context, b: Builder, state: State) -> None:
        """It updates `state` in place."""
        self.context, self.b, self.state = context, b, state
        self._values: dict[Tensor, Value] = {}

    def run(
        self, operators: Sequence[Operator], given: Mapping[Tensor, Value], wanted: Sequence[Tensor]
    ) -> list[Value]:
        self._values.update(given)
        caller = self.b.sources
        try:
            for operator in operators:
                self._import(operator)
        finally:
            self.b.sources = caller
        return [self._value(tensor) for tensor in wanted]

    def call(self, number: int, b: Builder, state: State, inputs: Sequence[Value]) -> list[Value]:
        """Build another subgraph with `b`."""
        structure = self.context.structure
        subgraph = structure.subgraphs[number]
        b.tally.count_ops(len(subgraph.operators))
        if len(inputs) != len(subgraph.inputs):
            raise ModelError(f"its subgraph takes {len(subgraph.inputs)} inputs, not {len(inputs)}")
        given = dict(zip(subgraph.inputs, inputs, strict=True))
        for tensor, value in given.items():
            _check_type(tensor, value)
        operators = structure.live(subgraph, subgraph.outputs)
        return TfliteScope(self.context, b, state).run(operators, given, subgraph.outputs)

    def assign(self, variable: Variable, value: Value) -> None:
        if (old := self.state.get(variable)) is not None:
            pairs = list(zip(old.shape, value.shape, strict=False))
            differs = any(isinstance(m, int) and isinstance(n, int) and m != n for m, n in pairs)
            if differs or (old.dtype, old.rank) != (value.dtype, value.rank):
                raise UnsupportedError(f"a variable cannot change from {old.type} to {value.type}")
            for pair in pairs:
                self.b.need.equal(*pair, "a variable's size cannot change from {} to {}")
            value = self.b.reshape(value, old.shape)
        self.state[variable] = value

    def _import(self, operator: Operator) -> None:
        source = operator.source
        pin = source.choice_among(self.context.pins) or ""
        lowering = lowering_of(operator)
        assert lowering is not None
        with lowering_node(self.b, (source._replace(pin=pin),)):
            for tensor in operator.outputs:
                check_usable(tensor)
            values = [self._value(tensor) if tensor else None for tensor in operator.inputs]
            # Ratios of scales may overflow. `Multiplier` refuses those, and tables saturate.
            with np.errstate(all="ignore"):
                lowered = lowering(Operation(self.b, operator, values, self))
            results = [lowered] if isinstance(lowered, Value) else lowered
            if len(results) != len(operator.outputs):
                raise ModelError(f"expected {len(results)} outputs, found {len(operator.outputs)}")
            for tensor, value in zip(operator.outputs, results, strict=True):
                self._define(tensor, value)

    def _define(self, tensor: Tensor, value: Value) -> None:
        _check_type(tensor, value)
        if tensor.is_variable:
            raise UnsupportedError(f"its output {tensor.name!r} is a variable tensor")
        if tensor in self._values or tensor.data is not None:
            raise ModelError(f"it defines {tensor.name!r} a second time")
        self._values[tensor] = value

    def _value(self, tensor: Tensor) -> Value:
        check_usable(tensor)
        if tensor in self.state:
            return self.state[tensor]
        if tensor in self._values:
            return self._values[tensor]
        if tensor.data is not None:
            return self.b.constant(tensor.data)
        if math.prod(tensor.shape) == 0:  # An empty constant has no data to tell it by.
            return self.b.constant(np.zeros(tensor.shape, tensor.dtype))
        raise ModelError(f"the tensor {tensor.name!r} is read before anything defines it")


def check_usable(tensor: Tensor) -> None:
    if tensor.obstacle:
        raise UnsupportedError(f"the tensor {tensor.name!r}: {tensor.obstacle}")


def _check_type(tensor: Tensor, value: Value) -> None:
    """Only the element type is held to: real files declare stale shapes."""
    check_usable(tensor)
    if value.type == BOX:
        raise UnsupportedError(f"the rank of {tensor.name!r} depends on the path that a call takes")
    if value.dtype != tensor.dtype:
        raise ModelError(f"{tensor.name!r} is declared as {tensor.element}, but is {value.dtype}")
