"""Operators that run other graphs, numbers that data decides, and assertions.

A number crosses the edge of a region as a scalar tensor, and is read back into a dimension.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from plait.frontends.torch.registry import AtenCall, as_tensor, lowers
from plait.frontends.torch.sizes import OpenSymbols, Symbols, expression_of
from plait.frontends.torch.truths import literally
from plait.ir import BOOL, I64, Dim, Value
from plait.ops import Builder
from plait.ops.control import FOREVER, Iteration, branch, loop
from plait.support.errors import UnsupportedError


def _as_number(b: Builder, given: Value | Dim) -> Dim:
    return b.read_sizes(b.cast(given, I64))[0] if isinstance(given, Value) else given


def _received(b: Builder, symbols: Symbols, example: Any, given: Any) -> Any:
    """`given` in the form of `example`, whose new symbols get their meanings from it."""
    pairs: list[tuple[int | torch.SymInt, Dim]]
    if isinstance(example, torch.Tensor):
        pairs = list(zip(example.shape, given.shape, strict=False))
    elif isinstance(example, torch.SymInt):
        pairs = [(example, given := _as_number(b, given))]
    else:
        return given
    for size, dim in pairs:
        if getattr(expression := expression_of(size), "is_Symbol", False):
            symbols.define(expression.name, dim)
    return given


def _run(call: AtenCall, module: fx.GraphModule, arguments: Sequence[Any], b: Builder) -> Any:
    # A copy, since a region's own symbols mean something else each time that it is built.
    symbols, sources = OpenSymbols(call.symbols), b.sources
    parameters = module.graph.find_nodes(op="placeholder")
    arguments = [
        _received(b, symbols, parameter.meta.get("val"), argument)
        for parameter, argument in zip(parameters, arguments, strict=True)
    ]
    results = call.run_region(b, symbols, module, arguments)
    b.sources = sources
    return results


def _results(call: AtenCall, values: Sequence[Value]) -> list[Any]:
    pairs = zip(call.node.meta["val"], values, strict=True)
    return [_received(call.b, call.symbols, example, value) for example, value in pairs]


def _truth(b: Builder, given: Value | Dim) -> Value:
    return b.cast(as_tensor(b, given), BOOL)


@lowers("higher_order.cond")
def cond(
    call: AtenCall,
    predicate: Value | Dim,
    then: fx.GraphModule,
    otherwise: fx.GraphModule,
    operands: Sequence[Any],
) -> list[Any]:
    def arm(module: fx.GraphModule, b: Builder) -> list[Value]:
        # Both arms give None in the same places, which nothing reads.
        return [as_tensor(b, 0 if x is None else x) for x in _run(call, module, operands, b)]

    condition = _truth(call.b, predicate)
    return _results(call, branch(call.b, condition, partial(arm, then), partial(arm, otherwise)))


@lowers("higher_order.while_loop")
def while_loop(
    call: AtenCall,
    condition: fx.GraphModule,
    body: fx.GraphModule,
    initial: Sequence[Any],
    captured: Sequence[Any],
) -> list[Any]:
    """The condition runs once before the loop, and then at the end of each iteration."""

    def holds(b: Builder, carried: Sequence[Any]) -> Value:
        answer = _run(call, condition, [*carried, *captured], b)
        return _truth(b, answer[0] if isinstance(answer, list | tuple) else answer)

    def iterate(b: Builder, _: Value, *carried: Value) -> Iteration:
        results = _run(call, body, [*carried, *captured], b)
        return Iteration([as_tensor(b, x) for x in results], go=holds(b, results))

    b = call.b
    first = [as_tensor(b, x) for x in initial]
    final, _ = loop(b, FOREVER, first, iterate, holds(b, initial), empty=())
    return _results(call, final)


@lowers("_local_scalar_dense", "item")
def item(call: AtenCall, x: Value) -> Dim:
    b, symbols, example = call.b, call.symbols, call.node.meta["val"]
    if x.dtype.kind not in "biu":
        raise UnsupportedError("it takes a float out of a tensor: keep the tensor instead")
    number = _as_number(b, x)
    if isinstance(example, torch.SymBool):
        # PyTorch spells it as a new integer's being one.
        for symbol in example.node.expr.free_symbols:
            symbols.define(symbol.name, number)
        return number
    _received(b, symbols, example, number)
    return b.need.equal(symbols.size(example), number, "PyTorch expects {}, but it holds {}")


@lowers("_assert_scalar", "_assert_async")
def assert_(call: AtenCall, condition: Value | Dim, message: str = "an assertion failed") -> None:
    b = call.b
    holds = _as_number(b, _truth(b, condition)) if isinstance(condition, Value) else condition
    b.need.zero(1 - holds, literally(message))


@lowers("sym_constrain_range")
def constrain_range(
    call: AtenCall, size: Dim, min: int | None = None, max: int | None = None
) -> None:
    if min is not None:
        call.b.need.at_most(min, size, "expected at least {}, found {}")
    if max is not None:
        call.b.need.at_most(size, max, "found {}, but expected at most {}")


@lowers("sym_constrain_range_for_size")
def constrain_size(
    call: AtenCall, size: Dim, min: int | None = None, max: int | None = None
) -> None:
    constrain_range(call, size, min or 0, max)


@lowers("_assert_tensor_metadata")
def assert_metadata(call: AtenCall, x: Value, *metadata: Any, **named: Any) -> None:
    """Tracing has tested it on the type that `x` is held to, and strides are Plait's to choose."""
