"""Operators that run other subgraphs, and those that read and write resource variables."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from plait.frontends.tflite.context import State
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.registry import on_stored
from plait.ir import I32, Value
from plait.ops import Builder
from plait.ops.control import FOREVER, Iteration, branch, loop
from plait.support.errors import ModelError, UnsupportedError


def _arguments(op: Operation) -> list[Value]:
    return [op.input(index) for index in range(len(op.values))]


def _may_write_state(op: Operation) -> bool:
    return op.scope.context.structure.writes_state(op.operator)


@on_stored("STABLEHLO_COMPOSITE")
def composite(op: Operation) -> Sequence[Value]:
    scope = op.scope
    return scope.call(op.options.decomposition_subgraph_index, op.b, scope.state, _arguments(op))


@on_stored("IF")
def if_(op: Operation) -> Sequence[Value]:
    scope, (condition, *arguments) = op.scope, op.inputs
    variables = list(scope.state) if _may_write_state(op) else []

    def arm(number: int, b: Builder) -> list[Value]:
        state = dict(scope.state)
        results = scope.call(number, b, state, arguments)
        return [*(state[variable] for variable in variables), *results]

    then, otherwise = op.options.then_subgraph_index, op.options.else_subgraph_index
    results = branch(op.b, condition, partial(arm, then), partial(arm, otherwise))
    scope.state.update(zip(variables, results, strict=False))
    return results[len(variables) :]


@on_stored("WHILE")
def while_(op: Operation) -> Sequence[Value]:
    """The condition runs once before the loop, and then at the end of each iteration."""
    scope, options, initial = op.scope, op.options, _arguments(op)
    body = scope.context.structure.subgraphs[options.body_subgraph_index]
    if not len(body.inputs) == len(body.outputs) == len(initial):
        raise ModelError(f"its body must take and give {len(initial)} values")
    # Weights and handles pass through the body untouched, and so stay constants.
    changing = [i for i, tensor in enumerate(body.inputs) if body.outputs[i] is not tensor]

    def holds(b: Builder, state: State, values: Sequence[Value]) -> Value:
        results = scope.call(options.cond_subgraph_index, b, state, values)
        b.need.that(len(results) == 1, f"its condition gives {len(results)} values")
        return results[0]

    def with_changes(carried: Sequence[Value]) -> list[Value]:
        changes = dict(zip(changing, carried, strict=False))
        return [changes.get(i, value) for i, value in enumerate(initial)]

    def to_carry(values: Sequence[Value], state: State) -> list[Value]:
        return [*(values[i] for i in changing), *(state[variable] for variable in variables)]

    def iterate(b: Builder, _: Value, *carried: Value) -> Iteration:
        state = scope.state | dict(zip(variables, carried[len(changing) :], strict=True))
        values = scope.call(options.body_subgraph_index, b, state, with_changes(carried))
        go = holds(b, state, values)
        return Iteration(to_carry(values, state), go=go)

    go = holds(op.b, scope.state, initial)
    variables = list(scope.state) if _may_write_state(op) else []
    final, _ = loop(op.b, FOREVER, to_carry(initial, scope.state), iterate, go, empty=())
    scope.state.update(zip(variables, final[len(changing) :], strict=True))
    return with_changes(final)


@on_stored("CALL_ONCE")
def call_once(op: Operation) -> Sequence[Value]:
    """It has run at load, and what it assigned is the model's first state."""
    context = op.scope.context
    if context.structure.subgraphs[op.options.init_subgraph_index] not in context.initialisers:
        raise UnsupportedError("CALL_ONCE is supported only in a model's entry point")
    return []


@on_stored("VAR_HANDLE")
def var_handle(op: Operation) -> Value:
    resources, key = op.scope.context.resources, (op.options.container, op.options.shared_name)
    if key not in resources:
        resources.append(key)
    return op.b.constant(resources.index(key), I32)


def _resource(op: Operation) -> int:
    number = op.input(0).scalar
    if number is None:
        raise UnsupportedError("which variable it uses must be known at load")
    op.b.need.that(isinstance(number, int), f"expected a handle, found {op.input(0).type}")
    return int(number)


@on_stored("READ_VARIABLE")
def read_variable(op: Operation) -> Value:
    if (value := op.scope.state.get(_resource(op))) is None:
        raise UnsupportedError("it reads a variable that neither CALL_ONCE nor this call has set")
    return value


@on_stored("ASSIGN_VARIABLE")
def assign_variable(op: Operation) -> Sequence[Value]:
    op.scope.assign(_resource(op), op.input(1))
    return []
