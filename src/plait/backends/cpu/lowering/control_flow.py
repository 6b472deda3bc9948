"""Native control flow: branches and loops become jumps between the schedule's kernel calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from plait.backends.cpu.kernels import control_flow
from plait.backends.cpu.lowering.rules import lowers
from plait.backends.cpu.lowering.schedule import Region, Schedule
from plait.backends.cpu.lowering.shape_fixer import ShapeFixer, Site
from plait.backends.tensor import Tensor, coalesce
from plait.ir import BOX, I64, Graph, Node
from plait.ops.control import If, Loop, Nested


def _unstable(node: Node) -> str | None:
    assert isinstance(node.op, Nested)
    if node.op.defines:
        return "the sizes of its results depend on the path taken"
    values = (*node.inputs, *node.outputs)
    if any(value.type == BOX or value.dtype.kind in "Oc" for value in values):
        return "it passes values that are not tensors of real numbers"
    return None


@lowers(If, refusal=_unstable)
def branch(site: Site, op: If, *inputs: Tensor) -> list[Tensor]:
    s, outputs = site.s, list[Tensor]()

    def arm(graph: Graph, captures: Sequence[Tensor]) -> None:
        with _region(site, graph):
            results = _inline(site, graph, captures)
            outputs[:] = outputs or [s.new(x.dtype, x.shape, x.order) for x in results]
            for out, result in zip(outputs, results, strict=True):
                s.copy(out, result)

    then, otherwise = zip(op.regions, op.captures(inputs), strict=True)
    land_otherwise = _jump(s, control_flow.jump_if, inputs[0], holds=False)
    arm(*then)
    land_end = _jump(s, control_flow.jump_if, s.constant(np.array(True)), holds=True)
    land_otherwise()
    arm(*otherwise)
    land_end()
    return outputs


@lowers(Loop, refusal=_unstable)
def loop(site: Site, op: Loop, limit: Tensor, go: Tensor, *inputs: Tensor) -> list[Tensor]:
    s, (body,), count = site.s, op.regions, op.carried
    states = [s.new(x.dtype, x.shape, x.order) for x in inputs[:count]]
    for state, initial in zip(states, inputs, strict=False):
        s.copy(state, initial)
    stacks = [s.new(type_.dtype, type_.shape) for type_ in op.results[count:]]
    iteration = s.new(I64, ())

    land_end = _jump(s, control_flow.enter_loop, iteration, limit, go)
    top = len(s.steps)
    with _region(site, body, repeats=True):
        go_on, *results = _inline(site, body, [iteration, *states, *inputs[count:]])
        for stack, row in zip(stacks, results[count:], strict=True):
            _write_row(s, stack, row, iteration)

        def detached(x: Tensor) -> Tensor:
            """All states change at once, so a view of one must not see its new value."""
            return s.copied(x, x.order) if any(x.buffer is each.buffer for each in states) else x

        go_on = detached(go_on)
        changes = [
            (old, detached(new)) for old, new in zip(states, results, strict=False) if new != old
        ]
        for state, new in changes:
            s.copy(state, new)
        s.jumps[len(s.steps)] = top
        s.add(control_flow.repeat_loop, iteration, limit, go_on)
    land_end()
    return [*states, *stacks]


def _inline(site: Site, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    results = ShapeFixer(graph, site.s).run(inputs)
    site.s.sources = site.node.sources
    return results


@contextmanager
def _region(site: Site, graph: Graph, repeats: bool = False) -> Iterator[None]:
    s = site.s
    # What a region packs is not there when the region has not run.
    start, packed = len(s.steps), dict(s.packed)
    yield
    s.packed = packed | {key: x for key, x in s.packed.items() if x.buffer.data is not None}
    if graph.checks and start == len(s.steps):
        # A trap needs a step to replace.
        _jump(s, control_flow.jump_if, s.constant(np.array(True)), holds=True)()
    s.regions.append(Region(range(start, len(s.steps)), graph.checks, repeats))


def _jump(
    s: Schedule, kernel: Callable[..., None], *operands: Tensor, **settings: Any
) -> Callable[[], None]:
    """Add a step that may jump forwards. Calling the result makes it land at the next one added."""
    origin = len(s.steps)
    s.add(kernel, *operands, **settings)

    def land() -> None:
        s.jumps[origin] = len(s.steps)

    return land


def _write_row(s: Schedule, stack: Tensor, row: Tensor, iteration: Tensor) -> None:
    stack, row = coalesce([stack, row.broadcast(stack.shape)], 1, stack.rank)
    row = row.strided([(1, 0), *row.axes[1:]])
    s.add(control_flow.write_row, stack.split(0, stack.shape[0], 1), row, iteration)
