"""Branches and loops, and the functions that build them from callbacks.

Results whose types are the same on every path keep those types, and then a backend may run the
whole construct. Sizes that differ become new symbols, and ranks that differ become boxes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from plait.ir import BOOL, BOX, I64, Array, Dim, Graph, TensorType, Value, dims
from plait.ir.checks import ShapeError
from plait.ops.builder import Builder
from plait.ops.host import HostCall, HostOp
from plait.ops.movement import Slice

T = TypeVar("T")

FOREVER = 2**63 - 1
_CHUNK_BYTES, _CHUNK_ROWS = 1 << 20, 4096


@dataclass(frozen=True, eq=False, kw_only=True)
class Nested(HostOp):
    """Its inputs are its own operands, and then what each of its regions captures."""

    graphs: tuple[Graph, ...] = field(repr=False)
    carried: int = 0

    # How many operands the op has, and how many parameters a region has, beside those carried.
    own_operands: ClassVar[int]
    own_parameters: ClassVar[int]

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.graphs

    @property
    def symbols(self) -> set[str]:
        return set().union(*(graph.symbols for graph in self.graphs))

    @property
    def operand_count(self) -> int:
        return self.own_operands + self.carried

    def captures(self, inputs: Sequence[T]) -> list[Sequence[T]]:
        groups, start = [], self.operand_count
        for graph in self.graphs:
            count = len(graph.inputs) - self.own_parameters - self.carried
            groups.append(inputs[start : start + count])
            start += count
        return groups


class If(Nested):
    """(condition) -> the results of the first region if it holds, else those of the second."""

    own_operands, own_parameters = 1, 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Loop(Nested):
    """(limit, go, *carried) -> (*carried, *stacked).

    While `go` holds, at most `limit` times: (go, *carried, *scanned) = body(iteration, *carried).
    Each scanned value is stacked along a new first axis. If the results' types have more rows than
    there were iterations, the rest are undefined.
    """

    # For each stacked value, what stands in for all that only an iteration would have told of it.
    empty: Sequence[Array] = field(default=(), repr=False)

    own_operands, own_parameters = 2, 1


class Iteration(NamedTuple):
    carried: Sequence[Value]
    scanned: Sequence[Value] = ()
    go: Value | None = None


Arm = Callable[[Builder], Sequence[Value]]
Looped = tuple[Sequence[Value], Sequence[Value]]


def branch(b: Builder, condition: Value, then: Arm, otherwise: Arm) -> Sequence[Value]:
    condition = _scalar(b, condition, "b")
    if condition.scalar is not None:
        return then(b) if condition.scalar else otherwise(b)

    built: list[tuple[Builder, Graph]] = []
    for arm, other, taken in ((then, otherwise, 1), (otherwise, then, 0)):
        inner = Builder(parent=b)
        try:
            with inner.active():
                built.append((inner, inner.graph((), arm(inner))))
        except ShapeError as error:
            # Exporters guard an op with a test of the very sizes that it cannot take.
            _forbid(b, condition if taken else ~condition, error)
            return other(b)

    first, second = (graph.outputs for _, graph in built)
    b.need.that(
        len(first) == len(second), f"its branches give {len(first)} and {len(second)} results"
    )
    varying: set[Dim] = set()
    results = tuple(_joined(b, x.type, y.type, varying) for x, y in zip(first, second, strict=True))
    op = If(results, _names(varying), graphs=tuple(graph for _, graph in built))
    return b.host(op, condition, *(value for inner, _ in built for value in inner.captures))


def loop(
    b: Builder,
    limit: Value | Dim,
    initial: Sequence[Value],
    body: Callable[..., Iteration],
    go: Value | None = None,
    empty: Sequence[Array] | None = None,
) -> Looped:
    """The carried values at the end, and the stacked ones.

    `body` takes a builder, the iteration's number and the carried values. It may be called again,
    with wider types, so it must do nothing but build. `empty` is what no iterations stack, for a
    body from a model: its types may not be known, and it may not fit unless it never runs.
    """
    limit = b.cast(_scalar(b, limit, "i"), I64) if isinstance(limit, Value) else b.extents(limit)
    go = _scalar(b, go, "b") if go else b.constant(True)
    try:
        traced = _Body(b, initial, body)
    except ShapeError as error:
        if empty is None:
            raise
        _forbid(b, _enters(b, limit, go), error)
        return initial, [b.constant(stack) for stack in empty]
    b.need.that(
        empty is None or len(empty) == len(traced.scanned), "its body's results do not match"
    )
    if traced.scanned and go.scalar and traced.graph.outputs[0].scalar:
        return traced.run(limit, go, dims.maximum(b.read_sizes(limit)[0], 0), empty or ())
    if traced.scanned and traced.is_stable:
        row_bytes = sum(dims.maximum(row.size, 0) * row.dtype.itemsize for row in traced.scanned)
        rows = dims.minimum(_CHUNK_BYTES // (row_bytes + 1) + 1, _CHUNK_ROWS)
        return _in_chunks(b, limit, initial, body, go, rows)
    return traced.run(limit, go, None, empty or ())


class _Body:
    """A loop's body, built with wider and wider types until it gives back those that it takes."""

    def __init__(
        self, b: Builder, initial: Sequence[Value], body: Callable[..., Iteration]
    ) -> None:
        self._b = b
        self._varying: set[Dim] = set()
        self._carried = [value.type for value in initial]
        while True:
            inner = Builder(parent=b)
            parameters = [inner.parameter(type_) for type_ in (TensorType(I64, ()), *self._carried)]
            with inner.active():
                step = body(inner, *parameters)
            b.need.that(len(step.carried) == len(initial), "its body gives too few results")
            pairs = zip(self._carried, step.carried, strict=True)
            widened = [_joined(b, type_, value.type, self._varying) for type_, value in pairs]
            if widened == self._carried:
                break
            self._carried = widened
        go = _scalar(inner, step.go, "b") if step.go else b.constant(True)
        self.graph = inner.graph(parameters, [go, *step.carried, *step.scanned])
        self.scanned = [value.type for value in step.scanned]
        self._operands = *initial, *inner.captures
        # The symbols whose values may differ from one iteration to the next.
        self._inside = set(_names(self._varying)).union(*map(_defined_by, self.graph.definitions))
        self.is_stable = not self._inside and all(v.type != BOX for v in self.graph.outputs)

    def run(self, limit: Value, go: Value, rows: Dim | None, empty: Sequence[Array] = ()) -> Looped:
        """`rows` is how many are stacked, if that is known. It is never less than `limit`."""
        invented = set(self._varying)

        def fresh() -> Dim:
            invented.add(size := dims.fresh())
            return size

        length = fresh() if rows is None else rows

        def stacked(row: TensorType) -> TensorType:
            shape = (
                fresh() if dims.symbols(size) & self._inside else dims.maximum(size, 0)
                for size in row.shape
            )
            return BOX if row == BOX else row.with_shape((length, *shape))

        results, count = (*self._carried, *map(stacked, self.scanned)), len(self._carried)
        defines = _names(size for type_ in results for size in type_.shape if size in invented)
        op = Loop(results, defines, graphs=(self.graph,), carried=count, empty=empty)
        outputs = self._b.host(op, limit, go, *self._operands)
        return outputs[:count], outputs[count:]


def _in_chunks(
    b: Builder,
    limit: Value,
    initial: Sequence[Value],
    body: Callable[..., Iteration],
    go: Value,
    rows: Dim,
) -> Looped:
    """A loop that stacks an unknown number of rows, as a loop around one with fixed shapes.

    A backend can run the inner loop whole, which leaves the host one iteration for each chunk.
    """
    yes = b.constant(True)

    def one_iteration(
        inner: Builder, _: Value, done: Value, going: Value, *carried: Value
    ) -> Iteration:
        step = body(inner, done, *carried)
        going = _scalar(inner, step.go, "b") if step.go else yes
        return Iteration([done + 1, going, *step.carried], step.scanned, going)

    def one_chunk(outer: Builder, _: Value, done: Value, *carried: Value) -> Iteration:
        iterations = outer.minimum(limit - done, outer.extents(rows))
        chunk = _Body(outer, [done, yes, *carried], one_iteration)
        (done, going, *rest), stacked = chunk.run(iterations, yes, rows)
        return Iteration([done, *rest], stacked, going & (done < limit))

    go = _enters(b, limit, go)
    state, chunks = _Body(b, [b.extents(0), *initial], one_chunk).run(b.extents(FOREVER), go, None)
    (count,) = b.read_sizes(state[0], signed=False)
    joined = (b.reshape(x, (x.shape[0] * rows, *x.shape[2:])) for x in chunks)
    return state[1:], [b.apply(Slice(0, 0, count), x) for x in joined]


def _enters(b: Builder, limit: Value, go: Value) -> Value:
    return go & (limit > 0)


def _forbid(b: Builder, condition: Value, error: ShapeError) -> None:
    """A region cannot take the sizes that it is given, so the call fails if it would run."""
    (flag,) = b.read_sizes(b.cast(condition, I64), signed=False)
    b.need.zero(flag, str(error).replace("{", "{{").replace("}", "}}"))


def _scalar(b: Builder, value: Value, kind: str) -> Value:
    if value.type == BOX:
        scalar = TensorType(BOOL if kind == "b" else I64, ())
        return b.host(HostCall((scalar,), label="Scalar", function=_unboxed), value)[0]
    b.need.kind(kind, value.type)
    return b.reshape(value, ())


def _unboxed(box: Any) -> list[Array]:
    return [np.reshape(box, ())]


def _joined(b: Builder, first: TensorType, second: TensorType, varying: set[Dim]) -> TensorType:
    """The narrowest type that covers both. It adds the sizes that it invents to `varying`."""
    if BOX in (first, second):
        return BOX
    b.need.that(first.dtype == second.dtype, f"a result is both {first.dtype} and {second.dtype}")
    if first.rank != second.rank:
        return BOX
    pairs = zip(first.shape, second.shape, strict=True)
    shape = tuple(x if x == y or x in varying else dims.fresh() for x, y in pairs)
    varying.update(set(shape) - set(first.shape))
    return first.with_shape(shape)


def _names(symbols: Iterable[Dim]) -> tuple[str, ...]:
    return tuple(sorted({name for dim in symbols for name in dims.symbols(dim)}))


def _defined_by(value: Value) -> tuple[str, ...]:
    assert isinstance(value.op, HostOp)
    return value.op.defines
