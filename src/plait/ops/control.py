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
from plait.ops.elementwise import And, Less
from plait.ops.host import Call, HostOp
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


class Loop(Nested):
    """(limit, go, *carried) -> (*carried, *stacked).

    While `go` holds, at most `limit` times: (go, *carried, *scanned) = body(iteration, *carried).
    Each scanned value is stacked along a new first axis.
    """

    own_operands, own_parameters = 2, 1


class Iteration(NamedTuple):
    carried: Sequence[Value]
    scanned: Sequence[Value] = ()
    go: Value | None = None


Arm = Callable[[Builder], Sequence[Value]]


def branch(b: Builder, condition: Value, then: Arm, otherwise: Arm) -> Sequence[Value]:
    condition = _scalar(b, condition, "b")
    if condition.scalar is not None:
        return then(b) if condition.scalar else otherwise(b)

    built: list[tuple[Builder, Graph]] = []
    for arm, other, taken in ((then, otherwise, 1), (otherwise, then, 0)):
        inner = Builder(parent=b)
        try:
            built.append((inner, inner.graph((), arm(inner))))
        except ShapeError as error:
            # Exporters guard an op with a test of the very sizes that it cannot take.
            (flag,) = b.read_sizes(b.cast(condition, I64), signed=False)
            cause = str(error).replace("{", "{{").replace("}", "}}")
            b.need.zero(flag + taken - 1, f"the branch that was taken cannot run: {cause}")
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
    rows: int | None = None,
    chunk: bool = True,
) -> tuple[Sequence[Value], Sequence[Value]]:
    """The carried values at the end, and the stacked ones.

    `body` takes a builder, the iteration's number and the carried values. It is called again, with
    wider types, for as long as it gives back a type that it was not given. With `rows`, the loop stops
    there at the latest, and what is stacked has that many rows, of which the last may be undefined.
    """
    limit = _scalar(b, limit, "i") if isinstance(limit, Value) else b.extents(limit)
    go = _scalar(b, go, "b") if go else b.constant(True)
    limit = b.cast(limit, I64) if rows is None else b.minimum(limit, rows)
    types = [value.type for value in initial]
    varying: set[Dim] = set()
    while True:
        inner = Builder(parent=b)
        parameters = [inner.parameter(type_) for type_ in (TensorType(I64, ()), *types)]
        step = body(inner, *parameters)
        b.need.that(
            len(step.carried) == len(types),
            f"it carries {len(types)} values in, {len(step.carried)} out",
        )
        widened = [_joined(b, t, v.type, varying) for t, v in zip(types, step.carried, strict=True)]
        if widened == types:
            break
        types = widened

    go_on = _scalar(inner, step.go, "b") if step.go else b.constant(True)
    graph = inner.graph(parameters, [go_on, *step.carried, *step.scanned])
    inside = set(_names(varying)).union(*(_defined_by(value) for value in graph.definitions))
    stable = not inside and all(value.type != BOX for value in graph.outputs)
    length: Dim
    if rows is not None:
        length = rows
    elif step.scanned and go.scalar and go_on.scalar:
        length = dims.maximum(b.read_sizes(limit)[0], 0)
    elif step.scanned and stable and chunk:
        row_bytes = sum(dims.typical(x.type.size) * x.dtype.itemsize for x in step.scanned)
        return _in_chunks(
            b, limit, initial, body, go, min(max(_CHUNK_BYTES // (row_bytes + 1), 1), _CHUNK_ROWS)
        )
    else:
        length = dims.fresh()
        varying.add(length)

    def stacked(element: TensorType) -> TensorType:
        shape = [dims.fresh() if dims.symbols(size) & inside else size for size in element.shape]
        varying.update(set(shape) - set(element.shape))
        return BOX if element == BOX else element.with_shape((length, *shape))

    results = (*types, *(stacked(value.type) for value in step.scanned))
    defines = _names(size for type_ in results for size in type_.shape if size in varying)
    op = Loop(results, defines, graphs=(graph,), carried=len(types))
    outputs = b.host(op, limit, go, *initial, *inner.captures)
    return outputs[: len(types)], outputs[len(types) :]


def _in_chunks(
    b: Builder,
    limit: Value,
    initial: Sequence[Value],
    body: Callable[..., Iteration],
    go: Value,
    rows: int,
) -> tuple[Sequence[Value], Sequence[Value]]:
    """A loop that stacks an unknown number of rows, as a loop around one with fixed shapes.

    A backend can run the inner loop whole, which leaves the host one trip for each chunk.
    """

    def one_trip(inner: Builder, _: Value, done: Value, going: Value, *carried: Value) -> Iteration:
        step = body(inner, done, *carried)
        going = _scalar(inner, step.go, "b") if step.go else going
        return Iteration([inner.add(done, 1), going, *step.carried], step.scanned, going)

    def one_chunk(outer: Builder, _: Value, done: Value, *carried: Value) -> Iteration:
        state = [done, outer.constant(True), *carried]
        (done, going, *rest), stacked = loop(
            outer, outer.sub(limit, done), state, one_trip, rows=rows
        )
        return Iteration(
            [done, *rest], stacked, outer.apply(And(), going, outer.apply(Less(), done, limit))
        )

    go = b.apply(And(), go, b.elementwise(Less(), 0, limit))
    (done, *finals), chunks = loop(b, FOREVER, [b.extents(0), *initial], one_chunk, go, chunk=False)
    (count,) = b.read_sizes(done, signed=False)
    flat = (b.reshape(x, (x.shape[0] * rows, *x.shape[2:])) for x in chunks)
    return finals, [b.apply(Slice(0, 0, count), x) for x in flat]


def _scalar(b: Builder, value: Value, kind: str) -> Value:
    if value.type == BOX:
        return b.host(
            Call(
                (TensorType(BOOL if kind == "b" else I64, ()),), label="Scalar", function=_unboxed
            ),
            value,
        )[0]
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
