"""Follows the rows of a batch through a graph.

A value either has no rows, and is then the same for every batch, or has them along one axis. Each
of its rows is then one and the same function of that row of the inputs, whatever the batch's size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from plait import ops
from plait.ir import I32, I64, Dim, Graph, Node, Shape, Sources, Value, describe, dims
from plait.ops.axes import parallel_axes
from plait.ops.blocks import PackedMatMul
from plait.ops.control import If, Loop
from plait.ops.host import HostOp, ReadSizes

# How many nodes back to look for the reason why a tensor repeats along an axis.
_DEPTH = 6


class Place(NamedTuple):
    """An axis that is [outer, batch, inner], flattened."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1


class Content(Enum):
    """Exporters spell `x[:, i]` as a gather with each row's number, which must go nowhere else."""

    DATA = auto()
    ROW_NUMBERS = auto()
    INDICES_BY_ROW = auto()  # Along the last axis, the first element is the row's number.


class Rows(NamedTuple):
    places: frozenset[Place]  # Only a fixed batch can leave a choice.
    content: Content = Content.DATA


State: TypeAlias = Rows | None


class Blocked(Exception):
    """Why there is no proof."""

    def __init__(self, reason: str, sources: Sources | None = None) -> None:
        super().__init__(reason if sources is None else f"{describe(sources)} {reason}")


class Proof:
    def __init__(self, size: Dim, settle: Callable[[Dim], Dim]) -> None:
        """`settle` writes a dimension in terms of the batch's `size`: a symbol, or a number."""
        self._size, self._settle = size, settle
        self._symbols = dims.symbols(size)

    def follow(self, graph: Graph, inputs: Sequence[State]) -> list[State]:
        states = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            results = self._results(node, [states.get(value) for value in node.inputs])
            for value, state in zip(node.outputs, results, strict=True):
                states[value] = self._fitted(node, value, state)
        return [states.get(value) for value in graph.outputs]

    def _results(self, node: Node, states: list[State]) -> Sequence[State]:
        op = node.op
        match op:
            case ops.Iota(count=count) if self._symbols and self._settle(count) == self._size:
                return [Rows(frozenset([Place(0)]), Content.ROW_NUMBERS)]
            case _ if any(state and state.content != Content.DATA for state in states):
                return [self._numbered(node, states)]
            case If():
                return self._branch(node, op, states)
            case Loop():
                return self._loop(node, op, states)
            case ReadSizes() if any(states):
                raise Blocked("makes a size depend on the rows' data", node.sources)
            case ReadSizes():
                return states
            case HostOp():
                raise Blocked("runs in Python, where rows cannot be followed", node.sources)
            case ops.Composite() if not isinstance(op, PackedMatMul):
                return self.follow(op.body_of(node), states)
        return [self._moved(node, states)]

    def _moved(self, node: Node, states: Sequence[State]) -> State:
        op, shape = node.op, self._shape(node.output)
        # The sizes among these ops' attributes are those of their results, which are checked.
        if not isinstance(op, ops.Reshape | ops.Expand | ops.Slice):
            varies = any(self._varies(dims.symbol(name)) for name in op.symbols)
        else:
            varies = isinstance(op, ops.Slice) and self._varies(op.start)
        if varies:
            raise Blocked("depends on the size of the batch", node.sources)
        if not any(states):
            return self._repeated(shape) if isinstance(op, ops.Expand) else None
        places = self._reshaped if isinstance(op, ops.Reshape) else self._carried
        return Rows(frozenset(places(node, states)))

    def _repeated(self, shape: Shape) -> State:
        """What is expanded to the batch's size has equal rows."""
        for axis, size in enumerate(shape):
            if self._varies(size) and (inner := quotient(size, self._size)) is not None:
                return Rows(frozenset([Place(axis, 1, inner)]))
        return None

    def _carried(self, node: Node, states: Sequence[State]) -> Iterator[Place]:
        shapes = [self._shape(value) for value in node.inputs]
        for axis, sources in parallel_axes(node.op, shapes, node.output.rank).items():
            operands = list(zip(node.inputs, states, sources, strict=True))
            offers = [
                {place._replace(axis=axis) for place in state.places if place.axis == source}
                for _, state, source in operands
                if state
            ]
            places = set.intersection(*offers)
            if places and all(state or self._repeats(x, source) for x, state, source in operands):
                yield from places

    def _reshaped(self, node: Node, states: Sequence[State]) -> Iterator[Place]:
        old, new, (state,) = self._shape(node.inputs[0]), self._shape(node.output), states
        moves = node.op.moves if isinstance(node.op, ops.Reshape) else None
        for place in state.places if state else ():
            if moves and (moved := moves[place.axis]) is not None:
                yield place._replace(axis=moved)
                continue
            before = dims.product(old[: place.axis]) * place.outer
            # What comes after the batch then agrees too, since a check holds the totals equal.
            for axis, size in enumerate(new):
                outer = quotient(before, dims.product(new[:axis]))
                if outer is not None and (inner := quotient(size, outer * self._size)) is not None:
                    yield Place(axis, outer, inner)

    def _numbered(self, node: Node, states: Sequence[State]) -> State:
        kinds = [state.content if state else Content.DATA for state in states]
        content = Content.ROW_NUMBERS
        match node.op, kinds:
            case ops.Reshape() | ops.Expand(), [Content.ROW_NUMBERS]:
                pass
            case ops.Cast(dtype=dtype), [Content.ROW_NUMBERS] if dtype in (I32, I64):
                pass
            case ops.Mul(), [Content.ROW_NUMBERS, Content.DATA] if node.inputs[1].scalar == 1:
                pass
            case ops.Concat(axis=axis), [Content.ROW_NUMBERS, *rest] if set(rest) <= {
                Content.DATA
            } and self._shape(node.inputs[0])[axis:] == (1,):
                content = Content.INDICES_BY_ROW
            case ops.GatherND(batch_axes=0), [Content.DATA, Content.INDICES_BY_ROW] if (
                states[0] and Place(0) in states[0].places
            ):
                # Each row reads only its own, as if from a table that all share.
                assert states[1]
                return Rows(states[1].places)
            case _:
                raise Blocked("uses the rows' numbers", node.sources)
        moved = self._moved(node, states)
        return moved and moved._replace(content=content)

    def _branch(self, node: Node, op: If, states: list[State]) -> list[State]:
        if states[0]:
            raise Blocked("chooses its branch by the rows' data", node.sources)
        arms = [
            zip(region.outputs, self.follow(region, captured), strict=True)
            for region, captured in zip(op.regions, op.captures(states), strict=True)
        ]
        return [self._either(node, *pair) for pair in zip(*arms, strict=True)]

    def _loop(self, node: Node, op: Loop, states: list[State]) -> list[State]:
        (body,), (captured,), count = op.regions, op.captures(states), op.carried
        initial = node.inputs[2 : 2 + count]
        carried = [
            state or self._equal_rows(x) for x, state in zip(initial, states[2:], strict=False)
        ]
        while True:
            go, *results = self.follow(body, [None, *carried, *captured])
            if go or any(states[:2]):
                raise Blocked("ends by the rows' data", node.sources)
            entering = zip(initial, carried, strict=True)
            leaving = zip(body.outputs[1:], results, strict=True)
            joined = [self._either(node, *pair) for pair in zip(entering, leaving, strict=False)]
            if joined == carried:
                break
            carried = joined
        return carried + [
            row and row._replace(places=stacked(row.places)) for row in results[count:]
        ]

    def _equal_rows(self, value: Value) -> State:
        """A first state for a fixed batch, such as zeros. Inside the loop it is no constant."""
        sizes = enumerate(self._shape(value)) if self._size != 1 else ()
        places = [Place(i) for i, size in sizes if size == self._size and self._repeats(value, i)]
        return Rows(frozenset(places)) if places else None

    def _either(self, node: Node, *choices: tuple[Value, State]) -> State:
        """The state of a value that may be any of several."""
        states = [state for _, state in choices if state]
        if any(state.content != Content.DATA for state in states):
            raise Blocked("uses the rows' numbers", node.sources)
        if not states:
            return None
        plain = [value for value, state in choices if not state]
        shared = frozenset.intersection(*(state.places for state in states))
        places = frozenset(p for p in shared if all(self._repeats(x, p.axis) for x in plain))
        if not places:
            raise Blocked("has its rows along different axes on different paths", node.sources)
        return Rows(places)

    def _fitted(self, node: Node, value: Value, state: State) -> State:
        """Rows fill their axis exactly, and the batch's size shows in no other."""
        shape = self._shape(value)
        varying = {axis for axis, size in enumerate(shape) if self._varies(size)}
        if state is None:
            if varying:
                raise Blocked("depends on the size of the batch", node.sources)
            return None
        places = frozenset(
            Place(axis, outer, inner)
            for axis, outer, inner in state.places
            if varying <= {axis} and shape[axis : axis + 1] == (outer * self._size * inner,)
            if not (self._varies(outer) or self._varies(inner))
        )
        if not places:
            raise Blocked("mixes the rows, or treats them differently", node.sources)
        return state._replace(places=places)

    def _repeats(self, value: Value, axis: int | None, depth: int = _DEPTH) -> bool:
        """Whether a value without rows is the same all along an axis."""
        if axis is None or self._shape(value)[axis : axis + 1] == (1,):
            return True
        if value.data is not None:
            filled = value.data.size and axis < value.rank
            return bool(filled and (value.data == value.data.take([0], axis)).all())
        if not (depth and value.node):
            return False
        inputs = value.node.inputs
        sources = parallel_axes(value.node.op, [x.shape for x in inputs], value.rank).get(axis)
        return sources is not None and all(
            self._repeats(x, source, depth - 1) for x, source in zip(inputs, sources, strict=True)
        )

    def _shape(self, value: Value) -> Shape:
        return tuple(map(self._settle, value.shape))

    def _varies(self, size: Dim) -> bool:
        return not self._symbols.isdisjoint(dims.symbols(self._settle(size)))


def stacked(places: frozenset[Place]) -> frozenset[Place]:
    """Behind the new first axis along which a loop stacks its results."""
    return frozenset(place._replace(axis=place.axis + 1) for place in places)


def quotient(a: Dim, b: Dim) -> Dim | None:
    """If it is exact."""
    return whole if b != 0 and (whole := a // b) * b == a else None
