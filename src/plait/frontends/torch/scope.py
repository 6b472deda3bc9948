"""Imports the nodes of one ATen graph, holding each result to the type that PyTorch expects."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx

import plait.frontends.torch.operators  # noqa: F401
from plait.frontends.common.lowering import lowering_node
from plait.frontends.torch import fast_paths
from plait.frontends.torch.reals import TAKING_REALS, real_of
from plait.frontends.torch.registry import AtenCall, lowering_of, name_of
from plait.frontends.torch.sizes import Symbols
from plait.frontends.torch.tensors import array_of, check_plain
from plait.frontends.torch.truths import truth_of
from plait.ir import Value
from plait.ir.source import Source
from plait.ops import Builder
from plait.support.errors import UnsupportedError

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_signature = cache(inspect.signature)


def decompositions() -> dict[Any, Any]:
    """PyTorch's own, for all operators but those with a lowering, which stay whole."""
    table = {**torch._decomp.core_aten_decompositions(), **fast_paths.DECOMPOSITIONS}
    return {target: function for target, function in table.items() if not lowering_of(target)}


def is_number(node: fx.Node) -> bool:
    """Whether it is arithmetic on sizes. Its formula is known, so it needs no lowering."""
    return isinstance(node.meta.get("val"), _SYMBOLIC | int | float)


def source_of(node: fx.Node, pins: Mapping[str, str] = {}) -> Source:
    source = Source(node.name, name_of(node.target).removesuffix(".default"))
    return source._replace(pin=source.choice_among(pins) or "")


class AtenScope:
    def __init__(self, b: Builder, symbols: Symbols, pins: Mapping[str, str] = {}) -> None:
        self.b, self.symbols, self.pins = b, symbols, pins
        self.values: dict[fx.Node, Any] = {}

    def run(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        """A whole graph's results, in the structure in which it returns them."""
        graph = module.graph
        self.values.update(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.nodes:
            if node.op == "call_function" and (lowering_of(node.target) or not is_number(node)):
                self.lower(node)
        return fx.node.map_arg(graph.output_node().args[0], self.read)

    def _run_region(
        self, b: Builder, symbols: Symbols, module: fx.GraphModule, arguments: Sequence[Any]
    ) -> Any:
        return AtenScope(b, symbols, self.pins).run(module, arguments)

    def read(self, node: fx.Node) -> Any:
        if node in self.values:
            return self.values[node]
        if node.op == "get_attr":
            found = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return self.constant(found) if isinstance(found, torch.Tensor) else found
        number = node.meta.get("val")
        if isinstance(number, torch.SymInt):
            return self.symbols.size(number)
        if isinstance(number, torch.SymBool):
            return truth_of(number, self.symbols)
        if not isinstance(number, int | float):
            raise UnsupportedError(f"its argument {node.name!r} is neither a tensor nor a size")
        return number

    def _read_real(self, node: fx.Node) -> Any:
        number = node.meta.get("val")
        if node in self.values or not isinstance(number, torch.SymFloat):
            return self.read(node)
        return real_of(self.b, number, self.symbols)

    def constant(self, tensor: torch.Tensor) -> Value:
        """It shares the tensor's memory."""
        check_plain(tensor)
        return self.b.constant(array_of(tensor))

    def lower(self, node: fx.Node) -> None:
        with lowering_node(self.b, (source_of(node, self.pins),)):
            self.values[node] = self._lowered(node)

    def _lowered(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            results, index = fx.node.map_arg(node.args, self.read)
            return results[index]  # type: ignore[index]
        if not (lowering := lowering_of(node.target)):
            raise UnsupportedError("it has no lowering")
        call, example = AtenCall(self.b, self.symbols, node, self._run_region), node.meta.get("val")
        takes_reals = name_of(node.target).partition(".")[0] in TAKING_REALS
        read = self._read_real if takes_reals else self.read
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), read)
        try:
            _signature(lowering).bind(call, *args, **kwargs)
        except TypeError as error:
            raise UnsupportedError(f"this form has no lowering: {error}") from None
        results = lowering(call, *args, **kwargs)
        if not isinstance(example, list | tuple):
            return self._checked(results, example)
        for user in node.users:
            picked = user.args[1] if user.target is operator.getitem and user.users else None
            if isinstance(picked, int) and results[picked] is None:
                raise UnsupportedError(f"its result {picked} has no lowering")
        return [self._checked(*pair) for pair in zip(results, example, strict=True)]

    def _checked(self, result: Any, example: Any) -> Any:
        if not isinstance(result, Value) or not isinstance(example, torch.Tensor):
            return result
        expected, need = self.symbols.type_of(example), self.b.need
        if result.type == expected:
            return result
        is_alike = (result.dtype, result.rank) == (expected.dtype, expected.rank)
        need.that(is_alike, f"PyTorch expects {expected}, but Plait gives {result.type}")
        for wanted, found in zip(expected.shape, result.shape, strict=True):
            need.equal(wanted, found, "PyTorch expects a size of {}, but Plait gives {}")
        return result
