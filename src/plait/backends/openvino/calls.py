"""Runs a compiled model on the caller's own arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from plait.backends.delegation import Guards, run_watched
from plait.backends.memory import address_of
from plait.backends.openvino import library, network
from plait.backends.watch import Watch
from plait.errors import BackendError, PlaitError
from plait.formats.onnx.export import export
from plait.ir import I64, Array, Graph, Sizes, Value


class Compilation:
    """A cluster, compiled for all sizes or for one set of them."""

    def __init__(self, graph: Graph, sizes: Sizes | None, threads: int) -> None:
        self.exported = exported = export(graph, sizes)
        self._model = network.compiled(exported, threads)
        # For each of its inputs, which of ours. It drops those that nothing reads.
        places = {name: i for i, name in enumerate([*exported.inputs, *exported.sizes])}
        self.feeds = [places[min(port.get_names() & places.keys())] for port in self._model.inputs]
        # A request serves one call at a time. With each is what it was last pointed at.
        self.idle: list[tuple[Any, object]] = []

    def borrow(self) -> tuple[Any, object]:
        try:
            return self.idle.pop()
        except IndexError:
            # The base class's requests are spared the Python wrapper's conversions.
            return library.load()._pyopenvino.CompiledModel.create_infer_request(self._model), None


class Call:
    """All of a call that the sizes decide."""

    def __init__(self, compilation: Compilation, graph: Graph, sizes: Sizes) -> None:
        ov, exported = library.load(), compilation.exported
        self._compilation, self._tensor = compilation, ov.Tensor
        self._identity = object()  # Not itself, which would make a cycle.
        self._given = [np.array([sizes(size)], I64) for size in exported.sizes.values()]
        self._guards = Guards(exported.guards, sizes) if exported.guards else None

        def form(x: Value | Array) -> tuple[Any, Any]:
            return ov.Shape(sizes.shape(x.shape)), ov.Type(x.dtype)

        inputs: list[Value | Array] = [*graph.inputs, *self._given]
        outputs: list[Value | Array] = [*graph.outputs]
        if self._guards:
            outputs.append(self._guards.allocate())
        self._inputs = [(port, i, *form(inputs[i])) for port, i in enumerate(compilation.feeds)]
        self._outputs = [(port, *form(output)) for port, output in enumerate(outputs)]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], watch: Watch) -> None:
        if guards := self._guards:
            outputs = [*outputs, guards.allocate()]
        try:
            self._infer([*inputs, *self._given], outputs, watch)
        except PlaitError:
            raise
        except Exception as error:  # Its errors have no base of their own.
            raise BackendError(f"openvino failed: {network.gist(error)}") from error
        if guards:
            guards.after(outputs[-1])

    def _infer(self, inputs: Sequence[Array], outputs: Sequence[Array], watch: Watch) -> None:
        (request, last), tensor = self._compilation.borrow(), self._tensor
        # To the request these are bare pointers. Those into the arena seldom change.
        places = self._identity, *map(address_of, inputs), *map(address_of, outputs)
        if places != last:
            for port, place, shape, type_ in self._inputs:
                request.set_input_tensor(port, tensor(inputs[place], shape, type_))
            for port, shape, type_ in self._outputs:
                request.set_output_tensor(port, tensor(outputs[port], shape, type_))
        if watch.probe:
            watch.probe.set_up()
        if watch.is_armed:
            run_watched(partial(_infer_cancellably, request), request.cancel, watch)
        else:
            request.infer({}, True, False)  # No more inputs, and no copies of results.
        self._compilation.idle.append((request, places))  # One that has failed is dropped.


def _infer_cancellably(request: Any) -> None:
    """On one thread, `infer` takes a short cut that does not heed `cancel`."""
    request.start_async({}, None)
    request.wait()
