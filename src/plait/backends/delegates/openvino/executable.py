"""A compiled cluster, and what becomes of the calls that OpenVINO would get wrong."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial

from plait import ops
from plait.backends.delegates.base import check_types
from plait.backends.delegates.openvino.calls import Compilation, InferRequest
from plait.backends.delegates.openvino.integers import Ranges
from plait.backends.protocol import Bound, Executable
from plait.backends.registry import start
from plait.ir import Array, Graph, Node, Poly, Sizes, describe
from plait.support.call_context import CallContext
from plait.support.errors import UnsupportedError, warn
from plait.support.options import Options


class OpenVinoExecutable(Executable):
    """One compilation serves all sizes. Tuning makes another, for just one set of them."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self._graph, self._options = graph, options
        self._dtypes = [value.dtype for value in graph.inputs + graph.outputs]
        self._ranges = Ranges(graph)
        self._general = Compilation(graph, None, options.threads)
        self._varying = _varying_sizes(graph)
        self._has_warned = False

    def bind(self, sizes: Sizes) -> Bound:
        if node := next((node for size, node in self._varying.items() if not sizes(size)), None):
            return partial(self._divert, f"{describe(node.sources)} has an empty tensor", sizes)
        return self._guarded(self._general, sizes)

    def tune(self, sizes: Sizes) -> Bound:
        shapes = (value.shape for value in self._graph.inputs)
        extents = [*self._varying, *(size for shape in shapes for size in shape)]
        if not self._graph.symbols or not all(map(sizes, extents)):
            return self.bind(sizes)
        return self._guarded(Compilation(self._graph, sizes, self._options.threads), sizes)

    def _guarded(self, compilation: Compilation, sizes: Sizes) -> Bound:
        call, guard = InferRequest(compilation, self._graph, sizes), self._ranges.guard(sizes)

        def run(inputs: Sequence[Array], outputs: Sequence[Array], context: CallContext) -> None:
            check_types("openvino", [*inputs, *outputs], self._dtypes)
            if reason := guard(inputs):
                self._divert(reason, sizes, inputs, outputs, context)
            else:
                call.run(inputs, outputs, context)

        return run

    def _divert(
        self,
        reason: str,
        sizes: Sizes,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        context: CallContext,
    ) -> None:
        """Fall back for one call. If the inputs are at fault, that error comes first."""
        self._reference.bind(sizes)(inputs, outputs, context)
        if "reference" in self._options.backends or not any(output.size for output in outputs):
            return
        if self._options.strict:
            raise UnsupportedError(f"strict is set, and openvino cannot run this call: {reason}")
        if not self._has_warned:
            self._has_warned = True
            warn(f"calls in which {reason} leave openvino for the slow reference backend")

    @cached_property
    def _reference(self) -> Executable:
        backend = start("reference", self._options)
        return backend.compile(backend.prepare(self._graph))


def _varying_sizes(graph: Graph) -> dict[Poly, Node]:
    """Those that must not be zero, each with a node. OpenVINO may overrun an empty tensor.

    It does take an empty input to a concatenation, as decoders give it in their first step.
    """
    sizes: dict[Poly, Node] = {}
    for node in graph.nodes:
        for value in node.outputs + (() if isinstance(node.op, ops.Concat) else node.inputs):
            for size in value.shape:
                if isinstance(size, Poly):
                    sizes.setdefault(size, node)
    return sizes
