"""Some nodes of an ATen graph as a program, which reads and writes tensors where they lie.

A program's tensors are row-major. So one with another order of axes crosses as its transpose, and
a transpose within the program, which is only a view, turns it back.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import xxhash
from torch import fx

from plait.frontends.common.movement import inverse_order
from plait.frontends.torch.scope import AtenScope, is_number, source_of
from plait.frontends.torch.sizes import Symbols
from plait.frontends.torch.tensors import array_of, tensor_of
from plait.ir import BOOL, Module, TensorType, Value, dims
from plait.loading.compile_cache import obtain
from plait.loading.serialisation import Encoder
from plait.ops import Builder
from plait.runtime.program import Program
from plait.support.options import Options
from plait.torch.ancestry import ancestry
from plait.torch.layouts import dense_order, restrided, stride_order


@dataclass(frozen=True)
class Piece:
    nodes: Sequence[fx.Node]
    reads: Sequence[fx.Node]
    writes: Sequence[fx.Node]
    symbols: Symbols  # Of the whole graph, in the order in which a call gives their values.

    def compiled(self, weights: Mapping[int, torch.Tensor], options: Options) -> CompiledPiece:
        """The `weights` replace the reads at their positions."""
        module = self._imported(weights, options.pin)
        words = {word for source in module.sources for word in source[:2]}
        own = replace(options, pin={word: to for word, to in options.pin.items() if word in words})
        digest = _digest(module) if options.cache_dir else ""
        program = obtain(digest, lambda: module, None, own).program
        names = {value.name for value in module.graph.inputs}
        return CompiledPiece(
            program,
            [(i, x.name, _order(x)) for i, x in enumerate(self.reads) if i not in weights],
            [(i, name) for i, name in enumerate(self.symbols) if name in names],
            [(inverse_order(_order(x)), stride_order(x.meta["val"])) for x in self.writes],
        )

    def _imported(self, weights: Mapping[int, torch.Tensor], pins: Mapping[str, str]) -> Module:
        scope, inputs = AtenScope(b := Builder(), self.symbols, pins), []
        for position, node in enumerate(self.reads):
            if position in weights:
                scope.values[node] = scope.constant(weights[position])
                continue
            order, expected = _order(node), self.symbols.type_of(node.meta["val"])
            shape = [expected.shape[axis] for axis in order]
            # An input's size is a number or a name. One that is a formula is named after that.
            named = (
                n if isinstance(n, int) or dims.symbol_name(n) else dims.symbol(str(n))
                for n in shape
            )
            inputs.append(Value(expected.with_shape(tuple(named)), name=node.name))
            scope.values[node] = b.transpose(b.reshape(inputs[-1], shape), inverse_order(order))

        def is_known(node: fx.Node) -> bool:
            return node in scope.values or node.op != "call_function" or is_number(node)

        for wanted in (*self.nodes, *self.writes):
            for node in ancestry([wanted], is_known):
                scope.lower(node)
        results = [b.transpose(scope.values[node], _order(node)) for node in self.writes]
        # A symbol that no tensor shows arrives as the size of an empty one.
        shown = {dims.symbol_name(size) for value in inputs for size in value.shape}
        hidden = b.graph(inputs, results).symbols.intersection(self.symbols).difference(shown)
        inputs += (Value(TensorType(BOOL, (0, self.symbols[n])), name=n) for n in sorted(hidden))
        sources = tuple(source_of(node, pins) for node in scope.values if node not in self.reads)
        return Module(b.graph(inputs, results), tuple(x.name for x in self.writes), sources=sources)


@dataclass(frozen=True)
class CompiledPiece:
    program: Program
    tensors: Sequence[tuple[int, str, tuple[int, ...]]]  # Positions, names and orders of axes.
    sizes: Sequence[tuple[int, str]]
    results: Sequence[tuple[list[int], list[int]]]  # Transposes, and orders of strides.

    def __call__(self, reads: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
        feeds = {name: array_of(reads[i]).transpose(order) for i, name, order in self.tensors}
        for i, name in self.sizes:
            feeds[name] = np.empty((0, sizes[i]), BOOL)
        results = zip(self.program.run(feeds), self.results, strict=True)
        return [restrided(tensor_of(x.transpose(axes)), order) for x, (axes, order) in results]


def _order(node: fx.Node) -> tuple[int, ...]:
    """An input with gaps or repeats is copied into a row-major one."""
    example = node.meta["val"]
    return dense_order(example) or tuple(range(example.ndim))


def _digest(module: Module) -> str:
    """Of all that the cache itself would store of it."""
    encoder = Encoder({})
    encoder.encode(module)
    hasher = xxhash.xxh3_128(json.dumps(encoder.rows).encode())
    for array in encoder.arrays:
        hasher.update(array.data)
    return hasher.hexdigest()
