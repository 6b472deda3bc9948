"""A compiled model: its clusters in order, and the slots through which they pass tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from plait.backends.protocol import Bound, Executable
from plait.errors import BackendError, InputError
from plait.ir import Array, Check, Module, Sources, TensorType, Value, describe
from plait.ir.types import MAX_FOOTPRINT
from plait.plan.partition import Cluster
from plait.runtime.inputs import TensorSpec, bind_sizes, spec_of

# How many input signatures keep their plans.
SIGNATURES = 256

Signature = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Stage:
    executable: Executable
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    frees: tuple[int, ...]


class Program:
    """Holds no graph, so weights that a backend has packed are not kept a second time."""

    def __init__(self, module: Module, compiled: Sequence[tuple[Cluster, Executable]]) -> None:
        graph = module.graph
        self.inputs = tuple(spec_of(value.name, value.type) for value in graph.inputs)
        self.outputs = tuple(map(spec_of, module.output_names, (v.type for v in graph.outputs)))

        slots: dict[Value, int] = {}
        written = [value for cluster, _ in compiled for value in cluster.writes]
        for value in (*graph.inputs, *written, *graph.outputs):
            slots.setdefault(value, len(slots))
        self._initial = [value.data for value in slots][len(graph.inputs) :]

        last_reader = {value: cluster for cluster, _ in compiled for value in cluster.reads}
        kept = set(graph.outputs)
        self._stages = [
            Stage(
                executable,
                reads=tuple(slots[v] for v in cluster.reads),
                writes=tuple(slots[v] for v in cluster.writes),
                frees=tuple(
                    slots[v] for v in cluster.reads if last_reader[v] is cluster and v not in kept
                ),
            )
            for cluster, executable in compiled
        ]
        # Results belong to the caller, so an input, a constant or a repeat is copied.
        self._results = [
            (slots[value], value.node is None or value in graph.outputs[:position])
            for position, value in enumerate(graph.outputs)
        ]
        types = {value.type: node.sources for node in graph.nodes for value in node.outputs}
        bind = partial(_bind, self.inputs, graph.checks, types, self._stages)
        self._bind = lru_cache(SIGNATURES)(bind)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        slots: list[Any] = [*inputs, *self._initial]
        try:
            for stage, call in self._bind(tuple([array.shape for array in inputs])):
                results = call([slots[slot] for slot in stage.reads])
                for slot, result in zip(stage.writes, results, strict=True):
                    slots[slot] = result
                for slot in stage.frees:
                    slots[slot] = None
            return [slots[slot].copy() if copy else slots[slot] for slot, copy in self._results]
        except MemoryError as error:
            raise BackendError(f"out of memory: {error}") from None


def _bind(
    specs: Sequence[TensorSpec],
    checks: Sequence[Check],
    types: Mapping[TensorType, Sources],
    stages: Sequence[Stage],
    shapes: Signature,
) -> list[tuple[Stage, Bound]]:
    sizes = bind_sizes(specs, shapes, checks)
    try:
        for type_, sources in types.items():
            if (bound := type_.with_shape(sizes.shape(type_.shape))).footprint > MAX_FOOTPRINT:
                raise InputError(f"{describe(sources)}: {bound} is too large a tensor")
        return [(stage, stage.executable.bind(sizes)) for stage in stages]
    except ZeroDivisionError:
        raise InputError(f"with {dict(sizes.values)}, the model divides a size by zero") from None
