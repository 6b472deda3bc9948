"""Runs each op's NumPy definition: the oracle for tests, and the backend of last resort."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from plait.backends.protocol import Backend, Bound, Executable, bad_input
from plait.ir import Array, Graph, Node, Op, Sizes, Value
from plait.ops import IndexOutOfRange, Primitive
from plait.ops.host import HostOp
from plait.passes.decompose import decompose
from plait.support.call_context import CallContext
from plait.support.limits import require_memory
from plait.support.memory_planner import Lifetime, peak_of_live


class ReferenceBackend(Backend):
    name = "reference"
    version = np.__version__
    seconds_per_node = 5e-6

    def supports(self, node: Node) -> bool | str:
        return not isinstance(node.op, HostOp) or "left to the host"

    def prepare(self, cluster: Graph) -> Graph:
        return decompose(cluster)

    def compile(self, prepared: Graph) -> Interpreter:
        return Interpreter(prepared)


@dataclass(frozen=True)
class Interpreter(Executable):
    graph: Graph

    def bind(self, sizes: Sizes) -> Bound:
        require_memory(self._peak_bytes(sizes), "its tensors")
        return partial(self._run, sizes, [node.op.specialise(sizes) for node in self.graph.nodes])

    def _peak_bytes(self, sizes: Sizes) -> int:
        nodes = self.graph.nodes
        last = {value: step for step, node in enumerate(nodes) for value in node.inputs}
        last |= dict.fromkeys(self.graph.outputs, len(nodes))
        made = [node.output for node in nodes]
        lifetimes = [Lifetime(step, last.get(x, step)) for step, x in enumerate(made)]
        needed = [math.prod(sizes.shape(x.shape)) * x.dtype.itemsize for x in made]
        return peak_of_live(lifetimes, needed)

    def _run(
        self,
        sizes: Sizes,
        ops: Sequence[Op],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        context: CallContext,
    ) -> None:
        arrays = dict(zip(self.graph.inputs, inputs, strict=True))
        reads_left = self.graph.use_counts()

        def take(value: Value) -> Array:
            if value.data is not None:
                # BLAS sums in an order that follows the layout, and the cache keeps no strides.
                return np.asarray(value.data, order="C")
            reads_left[value] -= 1
            return arrays[value] if reads_left[value] else arrays.pop(value)

        for node, op in zip(self.graph.nodes, ops, strict=True):
            context.check()
            assert isinstance(op, Primitive)
            try:
                result = arrays[node.output] = op.run(node.output.type, *map(take, node.inputs))
            except IndexOutOfRange as error:
                raise bad_input(node.sources, error) from None
            assert result.shape == sizes.shape(node.output.shape), (op, result.shape, node.output)
        for value, output in zip(self.graph.outputs, outputs, strict=True):
            np.copyto(output, take(value), "no")
