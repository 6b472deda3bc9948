"""Runs a compiled model on the caller's own arrays."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from plait.backends.delegates.base import Guards, run_watched
from plait.backends.delegates.export import export
from plait.backends.delegates.openvino import library, network
from plait.ir import I64, Array, Graph, Sizes, Value
from plait.support.call_context import CallContext
from plait.support.errors import BackendError, PlaitError
from plait.support.host_memory import address_of


class Compilation:
    """A cluster, compiled for all sizes or for one set of them.

    OpenVINO gives its tensors their new shapes ahead of the work, but a node notes its inputs'
    shapes only once it has run. So a call that stops part way, at new sizes, leaves the two at
    odds, and later calls at other sizes would be wrong. It is then compiled again.
    """

    def __init__(self, graph: Graph, sizes: Sizes | None, threads: int) -> None:
        self.exported = exported = export(graph, sizes)
        self._threads, self._model = threads, network.compiled(exported, threads)
        # For each of its inputs, which of ours. It drops those that nothing reads.
        places = {name: i for i, name in enumerate([*exported.inputs, *exported.sizes])}
        self.feeds = [places[min(port.get_names() & places.keys())] for port in self._model.inputs]
        # Calls take turns, as they would on its one stream anyway.
        self.turn = threading.Lock()
        # The request, and what it was last pointed at. One that has failed is dropped.
        self._idle: tuple[Any, object] | None = None
        # The sizes of the last call that started, and whether any has finished with them.
        self._sizes: object = None
        self._is_settled = True

    def borrow(self, sizes: object) -> tuple[Any, object]:
        if sizes is not self._sizes and not self._is_settled:
            self._model = network.compiled(self.exported, self._threads)
            self._sizes, self._is_settled = None, True
        idle, self._idle = self._idle, None
        if idle:
            return idle
        # The base class's requests are spared the Python wrapper's conversions.
        return library.load()._pyopenvino.CompiledModel.create_infer_request(self._model), None

    def start(self, sizes: object) -> None:
        if sizes is not self._sizes:
            self._is_settled, self._sizes = False, sizes

    def finish(self, request: Any, places: object) -> None:
        self._idle, self._is_settled = (request, places), True


class InferRequest:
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

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], context: CallContext) -> None:
        if guards := self._guards:
            outputs = [*outputs, guards.allocate()]
        try:
            with context.turn(self._compilation.turn):
                self._infer([*inputs, *self._given], outputs, context)
        except PlaitError:
            raise
        except Exception as error:  # Its errors have no base of their own.
            raise BackendError(f"openvino failed: {network.gist(error)}") from error
        if guards:
            guards.after(outputs[-1])

    def _infer(
        self, inputs: Sequence[Array], outputs: Sequence[Array], context: CallContext
    ) -> None:
        (request, last), tensor = self._compilation.borrow(self._identity), self._tensor
        # To the request these are bare pointers. Those into the arena seldom change.
        places = self._identity, *map(address_of, inputs), *map(address_of, outputs)
        if places != last:
            for port, place, shape, type_ in self._inputs:
                request.set_input_tensor(port, tensor(inputs[place], shape, type_))
            for port, shape, type_ in self._outputs:
                request.set_output_tensor(port, tensor(outputs[port], shape, type_))
        if context.probe:
            context.probe.set_up()
        context.check()  # A call that is overdue already should spoil nothing.
        self._compilation.start(self._identity)
        if context.is_armed:
            infer = _infer_here if library.is_inherited else _infer_cancellably
            run_watched(partial(infer, request), request.cancel, context)
        else:
            _infer_here(request)
        self._compilation.finish(request, places)


def _infer_here(request: Any) -> None:
    request.infer({}, True, False)  # No more inputs, and no copies of results.


def _infer_cancellably(request: Any) -> None:
    """On a thread of OpenVINO's, since with `threads=1` its `infer` does not heed `cancel`."""
    request.start_async({}, None)
    request.wait()
