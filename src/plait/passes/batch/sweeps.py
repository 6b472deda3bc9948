"""Finds where a graph treats an input's axis of size one as time or space.

Nothing mixes along such an axis, so no proof tells it from a batch. What gives it away is an op
that would mix along it if it were longer: a recurrence, a window, a running sum, a softmax.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import TypeAlias

from plait import ops
from plait.ir import Graph, Node, Shape, Value, dims, elements
from plait.ops.axes import parallel_axes
from plait.ops.composites import LogSoftmax
from plait.ops.control import If, Loop
from plait.ops.cumulative import Cumulative
from plait.ops.host import HostOp
from plait.ops.resize import Resample
from plait.ops.selection import ArgExtreme, ArgSort
from plait.ops.window import Windowed
from plait.passes.batch.proof import Blocked, Place, quotient, stacked

# Where the axis may lie. A reshape can leave a choice, and an op that loses it leaves none.
Places: TypeAlias = frozenset[Place]


def refuse_time_and_space(graph: Graph, axes: Sequence[int | None]) -> None:
    _follow(graph, [frozenset() if axis is None else frozenset([Place(axis)]) for axis in axes])


def _follow(graph: Graph, inputs: Sequence[Places], recurs: bool = False) -> list[Places]:
    """With `recurs`, it is the body of a loop that computes on its state."""
    found = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        operands = [found.get(value, frozenset()) for value in node.inputs]
        if not any(operands):
            continue
        if _is_swept(node, operands, recurs):
            remedy = "`batch_axes` can say that it is a batch"
            raise Blocked(f"treats that axis as time or space ({remedy})", node.sources)
        found.update(zip(node.outputs, _results(node, operands, recurs), strict=False))
    return [found.get(value, frozenset()) for value in graph.outputs]


def _is_swept(node: Node, operands: Sequence[Places], recurs: bool) -> bool:
    """Where a reshape has left a choice, only an op on sequences decides against a batch."""
    places = _agreed(operands) if isinstance(node.op, ops.Concat) else operands[0]
    own = {place.axis for place in places if place == Place(place.axis)}
    if not own:
        return False
    return not own.isdisjoint(_sequence_axes(node, recurs)) or own.issubset(_mixed_axes(node))


def _sequence_axes(node: Node, recurs: bool) -> Collection[int]:
    """Of its first input: those along which it steps, or attends."""
    match node.op:
        case ops.Reshape(moves=moves, drops_time=True) if moves:
            return [moves.index(None)]
        case ops.Gather(axis=axis) if recurs and node.inputs[1].data is None:
            return [axis]
        case ops.Slice(axis=axis) if recurs and not node.op.is_static:
            return [axis]
        case ops.Softmax(axis=axis) | LogSoftmax(axis=axis) if node.inputs[0].shape[axis] == 1:
            return [axis]
    return ()


def _mixed_axes(node: Node) -> Collection[int]:
    """Of its first input: those along which it does what nobody does along a batch."""
    shape = node.inputs[0].shape
    match node.op:
        case Windowed(window=window):
            return [axis for axis, sweep in enumerate(window, 2) if sweep != ops.Sweep(1)]
        case Resample(axes=axes):
            return [axis for axis in axes if shape[axis] != node.output.shape[axis]]
        case ops.Pad():
            return [axis for axis, size in enumerate(shape) if size != node.output.shape[axis]]
        case Cumulative(axis=axis) | ArgSort(axis=axis) | ArgExtreme(axis=axis):
            return [axis]
        case ops.Slice(axis=axis, step=step) if step < 0:
            return [axis]
        case ops.Gather(axis=axis) if node.inputs[1].scalar == -1:
            return [axis]
        case ops.Concat(axis=axis) if any(part.data is not None for part in node.inputs):
            return [axis]
        case ops.MatMul():
            return [len(shape) - 1]
        # A statistic of the first axis and longer ones, or of the whole tensor, is one example's.
        case ops.Reduce(axes=axes) if len(axes) < len(shape):
            return axes if 0 not in axes or all(shape[i] == 1 for i in axes) else ()
    return ()


def _results(node: Node, operands: list[Places], recurs: bool) -> Sequence[Places]:
    op, first = node.op, operands[0]
    match op:
        case If():
            arms = zip(op.regions, op.captures(operands), strict=True)
            return list(map(frozenset.union, *(_follow(*arm, recurs) for arm in arms)))
        case Loop(regions=[body], carried=count):
            inputs = [frozenset[Place](), *operands[2:]]
            _, *results = _follow(body, inputs, _computes_on(body, body.inputs[1 : 1 + count]))
            return [*results[:count], *map(stacked, results[count:])]
        case HostOp():
            return ()
        case ops.Composite():
            return _follow(op.body_of(node), operands)
        case ops.Reshape():
            return [frozenset(new for old in first for new in _reshaped(node, op, old))]
        case ops.Concat() | ops.Pad() | ops.Slice():
            return [_agreed(operands)]
    axes = parallel_axes(op, [value.shape for value in node.inputs], node.output.rank)
    offers = [
        frozenset(p._replace(axis=to) for p in places for to in axes if axes[to][i] == p.axis)
        for i, places in enumerate(operands)
    ]
    return [_agreed(offers)]


def _agreed(offers: Sequence[Places]) -> Places:
    """One operand settles what is open in another. Queries and keys each keep their own axis."""
    made = [places for places in offers if places] or [frozenset()]
    common = frozenset.intersection(*made)
    return common if any(place == Place(place.axis) for place in common) else frozenset.union(*made)


def _reshaped(node: Node, op: ops.Reshape, place: Place) -> list[Place]:
    if op.moves is not None:
        return [] if (axis := op.moves[place.axis]) is None else [place._replace(axis=axis)]
    old, new = node.inputs[0].shape, op.shape
    kept = len(list(takewhile(lambda sizes: sizes[0] == sizes[1], zip(old, new, strict=False))))
    if place.axis < kept and new[kept : kept + 1] != (1,):
        return [place]
    places = list(_fitting(place, old, new))
    return [p for p in places if p.axis >= kept or place.axis < kept] or places


def _fitting(place: Place, old: Shape, new: Shape) -> Iterator[Place]:
    before = dims.product(old[: place.axis]) * place.outer
    after = dims.product(old[place.axis + 1 :]) * place.inner
    for axis in range(len(new)):
        outer = quotient(before, dims.product(new[:axis]))
        inner = quotient(after, dims.product(new[axis + 1 :]))
        if outer is not None and inner is not None:
            yield Place(axis, outer, inner)


def _computes_on(body: Graph, state: Sequence[Value]) -> bool:
    """A loop over the rows of a batch only counts, and collects its results."""
    derived = {value for value in state if elements.kind(value.dtype) == "f"}
    for node in body.nodes:
        if not derived.isdisjoint(node.inputs):
            if isinstance(node.op, ops.Elementwise | ops.MatMul | ops.Composite | Windowed):
                return True
            derived.update(y for y in node.outputs if elements.kind(y.dtype) == "f")
    return False
