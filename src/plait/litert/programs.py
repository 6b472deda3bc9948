"""Compiles a subgraph for the shapes that its inputs have been given, through the cache."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from plait.frontends.tflite.contents import Contents, Pattern, Signature, Tensor
from plait.frontends.tflite.structure import Structure
from plait.ir import Module, Sizes, TensorType, dims
from plait.loading.compile_cache import obtain
from plait.runtime.inputs import bind_sizes
from plait.runtime.interface import input_specs
from plait.runtime.lru import Lru
from plait.runtime.program import Program
from plait.support.cache_folder import key_of
from plait.support.errors import UnsupportedError, reporting_memory
from plait.support.host_memory import rare_collection
from plait.support.options import Options

Shape: TypeAlias = tuple[int, ...]
# What tells one program of a subgraph from another: its inputs' patterns, and its results.
Form: TypeAlias = tuple[tuple[Pattern, ...], tuple[Tensor, ...]]

_KEPT = 8  # Programs, each of which has its own packed weights.


class Programs:
    def __init__(self, contents: Contents, number: int, digest: str, options: Options) -> None:
        self._contents, self._subgraph = contents, contents.subgraphs[number]
        self._identity, self._options = (digest, number), options
        self.inputs = tuple(dict.fromkeys(self._subgraph.inputs))
        self._compiled: Lru[Form, Program] = Lru(_KEPT)
        self._needs_fixed_sizes = False

    def program(self, shapes: Sequence[Shape], results: tuple[Tensor, ...]) -> Program:
        """A size that has been changed becomes a symbol, so its next change compiles nothing."""
        patterns, fixed = self._patterns(shapes), tuple(shapes)
        if patterns != fixed:
            with suppress(UnsupportedError):  # An operator may need to know the size at load.
                return self._compiled.get((patterns, results), self._compile)
        program = self._compiled.get((fixed, results), self._compile)
        self._needs_fixed_sizes |= patterns != fixed
        return program

    def computed(self) -> tuple[Tensor, ...]:
        """All that the subgraph computes on the way to its outputs, and a caller may see."""
        subgraph = self._subgraph
        live = Structure(self._contents.subgraphs, subgraph).live(subgraph, subgraph.outputs)
        return tuple(t for operator in live for t in operator.outputs if not t.is_internal)

    def inferred_shapes(self, shapes: Sequence[Shape]) -> dict[Tensor, Shape]:
        """Of all computed tensors, but for those whose shapes depend on data."""
        if not (tensors := self.computed()):
            return {}
        module = self._module((self._patterns(shapes), tensors))
        sizes = bind_sizes(input_specs(module), shapes, ())
        return known_shapes(tensors, [value.type for value in module.graph.outputs], sizes)

    def _patterns(self, shapes: Sequence[Shape]) -> tuple[Pattern, ...]:
        return tuple(shapes if self._needs_fixed_sizes else map(_pattern, self.inputs, shapes))

    def _compile(self, form: Form) -> Program:
        patterns, results = form
        # The cache's key does not cover this module's code, so it holds all that is decided here.
        names = [[tensor.name for tensor in each] for each in (self.inputs, results)]
        digest = key_of(self._identity, patterns, names, self._shares_state)
        with reporting_memory(), rare_collection():
            return obtain(digest, partial(self._module, form), None, self._options).program

    @property
    def _shares_state(self) -> bool:
        signatures = self._contents.signatures
        return len({self._contents.subgraphs[0], *(each.subgraph for each in signatures)}) > 1

    def _module(self, form: Form) -> Module:
        # Imported here, because a start from the cache does not need it.
        from plait.frontends.tflite.importer import import_entry

        patterns, results = form
        inputs, outputs = ({t.name: t for t in each} for each in (self.inputs, results))
        entry = Signature("", self._subgraph, inputs, outputs)
        shapes = dict(zip(self.inputs, patterns, strict=True))
        return import_entry(self._contents, entry, {}, shapes, self._shares_state)


def known_shapes(
    tensors: Sequence[Tensor], types: Sequence[TensorType], sizes: Sizes
) -> dict[Tensor, Shape]:
    """Those that `sizes` decide. The types of the state may follow those of the tensors."""
    return {
        tensor: sizes.shape(type_.shape)
        for tensor, type_ in zip(tensors, types, strict=False)
        if all(dims.symbols(size) <= sizes.values.keys() for size in type_.shape)
    }


def _pattern(tensor: Tensor, shape: Shape) -> Pattern:
    if len(shape) != len(tensor.shape):
        return (None,) * len(shape)
    return tuple(n if n == size else None for n, size in zip(tensor.pattern, shape, strict=True))
