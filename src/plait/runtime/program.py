"""A compiled model: its outermost routine, between the caller's inputs and the caller's results."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plait.backends.watch import UNWATCHED, Watch
from plait.errors import BackendError, InputError
from plait.ir import BOX, Check, Module
from plait.ops.host import HostOp
from plait.runtime.cache import Lru
from plait.runtime.inputs import as_boxed_input, as_input, bind_sizes, spec_of
from plait.runtime.machine import Runnable
from plait.runtime.sizes import Symbols
from plait.runtime.trace import Span


class Program:
    def __init__(self, module: Module, routine: Runnable, checks: Sequence[Check]) -> None:
        """`checks` are those that the inputs' shapes decide. The routine makes the others."""
        graph, declared = module.graph, module.declared
        results = zip(module.output_names, graph.outputs, strict=True)
        self.inputs = tuple(spec_of(v.name, v.type, declared.get(v.name)) for v in graph.inputs)
        self.outputs = tuple(spec_of(name, v.type, declared.get(name)) for name, v in results)
        self._routine = routine
        self._names = {spec.name for spec in self.inputs}
        self._readers = [
            (spec, as_boxed_input if value.type == BOX else as_input)
            for spec, value in zip(self.inputs, graph.inputs, strict=True)
        ]
        self._shaped = [i for i, value in enumerate(graph.inputs) if value.type != BOX]
        self._checks = checks
        self._symbols: Lru[tuple[tuple[int, ...], ...], Symbols] = Lru()
        # Backends give fresh arrays. Anything else may be an input, a constant or a repeat.
        self._may_share = len(set(graph.outputs)) < len(graph.outputs) or any(
            value.node is None or isinstance(value.op, HostOp) for value in graph.outputs
        )

    def run(self, feeds: Mapping[str, Any], watch: Watch = UNWATCHED) -> list[Any]:
        try:
            inputs, symbols = self._read(feeds)
            results = self._routine.run(inputs, symbols, watch)
            return _owned(results, _identities(inputs)) if self._may_share else results
        except MemoryError as error:
            raise BackendError(f"out of memory: {error}") from None

    def warm_up(self, feeds: Mapping[str, Any]) -> None:
        try:
            self._routine.warm_up(*self._read(feeds), UNWATCHED)
        except MemoryError as error:
            raise BackendError(f"out of memory: {error}") from None

    def trace(self, feeds: Mapping[str, Any]) -> Span:
        """The record of a call, after one that has paid for whatever happens only once."""
        self.run(feeds)
        self.run(feeds, UNWATCHED.probed(Span()))
        root = Span()
        results = self.run(feeds, UNWATCHED.probed(root))
        root.end = time.perf_counter()
        del results
        return root

    def _read(self, feeds: Mapping[str, Any]) -> tuple[list[Any], Symbols]:
        if not isinstance(feeds, Mapping) or feeds.keys() != self._names:
            self._check_names(feeds)
        inputs = [read(spec, feeds.get(spec.name)) for spec, read in self._readers]
        shapes = tuple([inputs[i].shape for i in self._shaped])
        return inputs, self._symbols.get(shapes, self._bind).copy()

    def _bind(self, shapes: Sequence[tuple[int, ...]]) -> Symbols:
        return dict(bind_sizes([self.inputs[i] for i in self._shaped], shapes, self._checks).values)

    def _check_names(self, feeds: Mapping[str, Any]) -> None:
        names = [spec.name for spec in self.inputs]
        if not isinstance(feeds, Mapping):
            raise InputError(f"expected a dict of the inputs {names}, found {type(feeds).__name__}")
        missing = (
            spec.name for spec in self.inputs if spec.name not in feeds and not spec.optional
        )
        problems = [f"there is no input {name!r}" for name in feeds if name not in names]
        problems += [f"input {name!r} is missing" for name in missing]
        if problems:
            raise InputError(f"{', '.join(problems)}; the model takes {names}")


def _identities(values: Sequence[Any]) -> set[int]:
    return {id(item) for value in values for item in (value if type(value) is list else [value])}


def _owned(values: Sequence[Any], taken: set[int]) -> list[Any]:
    """The values, with a copy in place of each array that something else can reach."""
    results = []
    for value in values:
        if type(value) is list:
            value = _owned(value, taken)
        elif type(value) is np.ndarray:
            if id(value) in taken or not (value.flags.owndata and value.flags.writeable):
                value = value.copy()
            taken.add(id(value))
        results.append(value)
    return results
