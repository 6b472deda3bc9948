"""Imports a group of ATen nodes as a piece, which reads and writes tensors where they lie."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from torch import fx

from plait.frontends.common.movement import inverse_order
from plait.frontends.torch.scope import AtenScope, is_number, source_of
from plait.frontends.torch.sizes import Symbols
from plait.ir import BOOL, Module, TensorType, Value, dims
from plait.ops import Builder
from plait.torch.ancestry import ancestry
from plait.torch.layouts import dense_order, stride_order
from plait.torch.piece import EncodedModule, Piece


def import_piece(
    nodes: Sequence[fx.Node],
    reads: Sequence[fx.Node],
    writes: Sequence[fx.Node],
    weights: Collection[fx.Node],
    symbols: Symbols,
    pins: Mapping[str, str],
) -> Piece:
    """The `symbols` are the whole graph's, in the order in which a call gives their values."""
    scope = AtenScope(b := Builder(), symbols, pins)
    inputs = [_declare(scope, node) for node in reads]

    def is_known(node: fx.Node) -> bool:
        return node in scope.values or node.op != "call_function" or is_number(node)

    for wanted in (*nodes, *writes):
        for node in ancestry([wanted], is_known):
            scope.lower(node)
    results = [b.transpose(scope.values[node], _order(node)) for node in writes]
    # A symbol that no tensor shows arrives as the size of an empty one.
    shown = {dims.symbol_name(size) for value in inputs for size in value.shape}
    hidden = b.graph(inputs, results).symbols.intersection(symbols).difference(shown)
    inputs += (Value(TensorType(BOOL, (0, symbols[name])), name=name) for name in sorted(hidden))

    given = set(reads)
    sources = tuple(source_of(node, pins) for node in scope.values if node not in given)
    words = {word for source in sources for word in source[:2]}
    module = Module(b.graph(inputs, results), tuple(x.name for x in writes), sources=sources)
    return Piece(
        EncodedModule.of(module),
        {word: backend for word, backend in pins.items() if word in words},
        [(node.name, _order(node)) for node in reads],
        [position for position, node in enumerate(reads) if node in weights],
        [(position, name) for position, name in enumerate(symbols) if name in hidden],
        [(inverse_order(_order(node)), stride_order(node.meta["val"])) for node in writes],
    )


def _declare(scope: AtenScope, node: fx.Node) -> Value:
    order, expected = _order(node), scope.symbols.type_of(node.meta["val"])
    shape = [expected.shape[axis] for axis in order]
    # An input's size is a number or a name. One that is a formula is named after that.
    named = (n if isinstance(n, int) or dims.symbol_name(n) else dims.symbol(str(n)) for n in shape)
    value = Value(expected.with_shape(tuple(named)), name=node.name)
    scope.values[node] = scope.b.transpose(scope.b.reshape(value, shape), inverse_order(order))
    return value


def _order(node: fx.Node) -> tuple[int, ...]:
    """An input with gaps or repeats is copied into a row-major one."""
    example = node.meta["val"]
    return dense_order(example) or tuple(range(example.ndim))
