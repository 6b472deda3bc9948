"""A compiled model: its outermost routine, between the caller's inputs and the caller's results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from plait.backends.watch import UNWATCHED, Watch
from plait.errors import BackendError, InputError
from plait.ir import BOX, Check, Module
from plait.ops.host import HostOp
from plait.runtime.inputs import TensorSpec, as_boxed_input, as_input, bind_sizes, spec_of
from plait.runtime.machine import SIGNATURES, Routine


class Program:
    def __init__(self, module: Module, routine: Routine, checks: Sequence[Check]) -> None:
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
        specs = [self.inputs[i] for i in self._shaped]
        self._sizes = lru_cache(SIGNATURES)(partial(_symbol_values, specs, checks))
        # Backends give fresh arrays. Anything else may be an input, a constant or a repeat.
        self._may_share = len(set(graph.outputs)) < len(graph.outputs) or any(
            value.node is None or isinstance(value.op, HostOp) for value in graph.outputs
        )

    def run(self, feeds: Mapping[str, Any], watch: Watch = UNWATCHED) -> list[Any]:
        if not isinstance(feeds, Mapping) or feeds.keys() != self._names:
            self._check_names(feeds)
        try:
            inputs = [read(spec, feeds.get(spec.name)) for spec, read in self._readers]
            symbols = self._sizes(*[inputs[i].shape for i in self._shaped]).copy()
            results = self._routine.run(inputs, symbols, watch)
            return _owned(results, _identities(inputs)) if self._may_share else results
        except MemoryError as error:
            raise BackendError(f"out of memory: {error}") from None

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


def _symbol_values(
    specs: Sequence[TensorSpec], checks: Sequence[Check], *shapes: tuple[int, ...]
) -> dict[str, int]:
    return dict(bind_sizes(specs, shapes, checks).values)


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
