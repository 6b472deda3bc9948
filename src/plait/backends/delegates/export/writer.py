"""Writes a graph as ONNX nodes, by way of one small function for each op: its form."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from plait.ir import (
    BOOL,
    BOX,
    I64,
    Array,
    Dim,
    DType,
    Graph,
    Node,
    Op,
    Poly,
    Shape,
    Sources,
    Value,
    dims,
    elements,
)
from plait.ir.builder import SMALL
from plait.ops import Builder, Composite
from plait.ops.host import HostOp

OPSET = 21

AnyOp = TypeVar("AnyOp", bound=Op)


class NoForm(Exception):
    """Says why a node cannot be written exactly."""


class OnnxTensor(NamedTuple):
    """A name in the ONNX graph."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class Operator:
    """An ONNX node. An input that is left out is None."""

    op_type: str
    inputs: tuple[OnnxTensor | None, ...]
    outputs: tuple[OnnxTensor, ...]
    attributes: dict[str, Any]

    @property
    def regions(self) -> list[Region]:
        return [value for value in self.attributes.values() if isinstance(value, Region)]


@dataclass(frozen=True)
class Region:
    """The graph in an attribute. It may read any tensor that was made before its node."""

    inputs: dict[OnnxTensor, Shape]
    operators: list[Operator]
    outputs: dict[OnnxTensor, Shape]


@dataclass(frozen=True)
class Guard:
    """Indices from data, `count` in number, that address an axis of `size`."""

    sources: Sources
    size: Dim
    count: Dim


# A plain number takes the type of the last tensor beside it.
Operand: TypeAlias = Value | OnnxTensor | float
Form: TypeAlias = Callable[..., OnnxTensor | Sequence[OnnxTensor] | None]
AnyForm = TypeVar("AnyForm", bound=Form)

_FORMS: dict[type[Op], list[Form]] = {}


def form(*op_types: type[Op], fused: bool = False) -> Callable[[AnyForm], AnyForm]:
    """Register a function of the writer, the op and its inputs. It may decline by giving None.

    One that is `fused` covers a special case or a pattern, and is tried before the general one. A
    composite that none takes is written as its decomposition.
    """

    def register(function: AnyForm) -> AnyForm:
        for op_type in op_types:
            forms = _FORMS.setdefault(op_type, [])
            forms.insert(0 if fused else len(forms), function)
        return function

    return register


class Writer:
    """A form may write a whole pattern that ends in its node. What is left unread is dropped."""

    def __init__(self, graph: Graph) -> None:
        self.operators: list[Operator] = []
        self.inputs = [OnnxTensor(f"x{i}", value.dtype) for i, value in enumerate(graph.inputs)]
        self.constants: dict[OnnxTensor, Array] = {}
        self.given: dict[Dim, OnnxTensor] = {}  # The dimensions that become inputs.
        self.guards: list[tuple[Guard, OnnxTensor]] = []  # Each with its row of the faults.
        self.node: Node  # The one being written.
        self._graph = graph
        self._uses = graph.use_counts()
        self._numbers = itertools.count()
        self._written = dict(zip(graph.inputs, self.inputs, strict=True))
        self._constants: dict[Hashable, OnnxTensor] = {}
        self._sizes: dict[Shape, OnnxTensor] = {}

    def write(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            written = self._in_form(node)
            tensors = [written] if isinstance(written, OnnxTensor) else written
            self._written.update(zip(node.outputs, tensors, strict=True))

    def _in_form(self, node: Node) -> OnnxTensor | Sequence[OnnxTensor]:
        self.node, values = node, (*node.inputs, *node.outputs)
        forms = _FORMS.get(type(node.op), ())
        if (isinstance(node.op, HostOp) and not forms) or any(x.type == BOX for x in values):
            raise NoForm("left to the host")
        for value in values:
            if not (elements.is_native(value.dtype) or elements.is_half(value.dtype)):
                raise NoForm(f"tensors of {value.dtype} are not exported")
        for function in forms:
            if (written := function(self, node.op, *node.inputs)) is not None:
                return written
        if isinstance(node.op, Composite):
            return self._decomposed(node.op, node.inputs)
        raise NoForm(f"{node.op.name} on {values[0].dtype} has no exact form in ONNX")

    def _decomposed(self, op: Composite, inputs: Sequence[Value]) -> OnnxTensor:
        b = Builder()
        b.sources = self.node.sources
        stand_ins = [x if x.data is not None else Value(x.type) for x in inputs]
        with b.active():
            return self._inlined(b.graph(stand_ins, [op.decompose(b, *stand_ins)]), inputs)[0]

    def _inlined(self, graph: Graph, arguments: Iterable[Value | OnnxTensor]) -> list[OnnxTensor]:
        node = self.node
        self._written.update(zip(graph.inputs, map(self.tensor, arguments), strict=True))
        self._uses.update(graph.use_counts())
        self.write(graph.nodes)
        self.node = node
        return list(map(self.tensor, graph.outputs))

    def region(
        self, graph: Graph, arguments: Iterable[Value | OnnxTensor], inputs: dict[OnnxTensor, Shape]
    ) -> Region:
        """`arguments` are what the graph's inputs stand for: outer tensors, or `inputs`."""
        outer, guards = (self.operators, self._sizes), len(self.guards)
        self.operators, self._sizes = [], dict(self._sizes)
        results = self.named(self._inlined(graph, arguments), graph.outputs)
        if len(self.guards) > guards:
            raise NoForm("a region could not report an index that is out of range")
        region = Region(inputs, self.operators, results)
        self.operators, self._sizes = outer
        return region

    def named(
        self, results: Iterable[Value | OnnxTensor], outputs: Iterable[Value]
    ) -> dict[OnnxTensor, Shape]:
        """An output that is an outer tensor, a constant or a repeat needs a name of its own."""
        unclaimed = {tensor for operator in self.operators for tensor in operator.outputs}
        shapes = {}
        for tensor, value in zip(map(self.tensor, results), outputs, strict=True):
            shapes[tensor if tensor in unclaimed else self.op("Identity", tensor)] = value.shape
            unclaimed.discard(tensor)
        return shapes

    def feeder(self, value: Value, op_type: type[AnyOp]) -> tuple[AnyOp, Sequence[Value]] | None:
        """The op that makes `value` and its inputs, if it is of this type and has one reader."""
        if value.node and isinstance(value.node.op, op_type) and self._uses[value] == 1:
            return value.node.op, value.node.inputs
        return None

    def tensor(self, value: Value | OnnxTensor) -> OnnxTensor:
        if isinstance(value, OnnxTensor):
            return value
        if value.data is not None and value not in self._written:
            self._written[value] = self.constant(value.data)
        return self._written[value]

    def constant(self, data: ArrayLike, dtype: DType | None = None) -> OnnxTensor:
        with np.errstate(over="ignore"):
            array = np.asarray(data, dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= SMALL else id(array)
        if key not in self._constants:
            self._constants[key] = self.fresh(array.dtype)
            self.constants[self._constants[key]] = array
        return self._constants[key]

    def op(
        self, op_type: str, *inputs: Operand | None, dtype: DType | None = None, **attributes: Any
    ) -> OnnxTensor:
        """The result has the type of the first input, unless `dtype` is given."""
        tensors = self._operands(inputs)
        dtype = next(x.dtype for x in tensors if x) if dtype is None else dtype
        return self.results(op_type, tensors, [dtype], **attributes)[0]

    def results(
        self,
        op_type: str,
        inputs: Sequence[Operand | None],
        dtypes: Sequence[DType],
        **attributes: Any,
    ) -> tuple[OnnxTensor, ...]:
        outputs = tuple(map(self.fresh, dtypes))
        self.operators.append(Operator(op_type, self._operands(inputs), outputs, attributes))
        return outputs

    def chain(self, op_type: str, operands: Iterable[OnnxTensor]) -> OnnxTensor:
        return reduce(lambda a, b: self.op(op_type, a, b), operands)

    def test(self, op_type: str, *inputs: Operand) -> OnnxTensor:
        return self.op(op_type, *inputs, dtype=BOOL)

    def where(self, condition: Value | OnnxTensor, a: Operand, b: Operand) -> OnnxTensor:
        dtype = next(x.dtype for x in (a, b) if isinstance(x, Value | OnnxTensor))
        return self.op("Where", condition, a, b, dtype=dtype)

    def cast(self, x: Value | OnnxTensor, dtype: DType) -> OnnxTensor:
        return self.tensor(x) if x.dtype == dtype else self.op("Cast", x, dtype=dtype, to=dtype)

    def reshape(self, x: Value | OnnxTensor, shape: Iterable[Dim]) -> OnnxTensor:
        shape = tuple(shape)
        if 0 in shape:  # An optimiser that merges reshapes may forget `allowzero`.
            return self.op("Expand", self.constant(0, x.dtype), self.sizes(shape))
        return self.op("Reshape", x, self.sizes(shape), allowzero=1)

    def vector(self, x: Value) -> OnnxTensor:
        """The elements in one axis. A constant stays a constant, as fusions require."""
        if x.rank == 1:
            return self.tensor(x)
        return self.reshape(x, [x.type.size]) if x.data is None else self.constant(x.data.ravel())

    def sizes(self, sizes: Iterable[Dim]) -> OnnxTensor:
        """Dimensions as a vector of int64."""
        sizes = tuple(sizes)
        if all(isinstance(size, int) for size in sizes):
            return self.constant(dims.known(sizes), I64)
        if sizes not in self._sizes:
            if len(sizes) > 1:
                self._sizes[sizes] = self.op("Concat", *(self.sizes([n]) for n in sizes), axis=0)
            else:
                self._sizes[sizes] = self._dimension(*sizes)
        return self._sizes[sizes]

    def size(self, size: Dim) -> OnnxTensor:
        """A dimension as a scalar of int64."""
        if isinstance(size, int):
            return self.constant(size, I64)
        return self.reshape(self.sizes([size]), ())

    def _dimension(self, size: Dim) -> OnnxTensor:
        """An input's extent, a polynomial in such, or else a number that the host must give."""
        assert isinstance(size, Poly)
        for value, tensor in zip(self._graph.inputs, self.inputs, strict=True):
            if size in value.shape:
                axis = value.shape.index(size)
                return self.op("Shape", tensor, dtype=I64, start=axis, end=axis + 1)
        match size.terms:
            case (((_,), 1),):
                return self.given.setdefault(size, OnnxTensor(f"s{len(self.given)}", I64))
        terms = []
        for monomial, coefficient in size.terms:
            factors: list[Dim] = [Poly((((atom,), 1),)) for atom in monomial]
            factors += [coefficient] if coefficient != 1 or not factors else []
            terms.append(self.chain("Mul", (self.sizes([factor]) for factor in factors)))
        return self.chain("Add", terms)

    def _operands(self, inputs: Sequence[Operand | None]) -> tuple[OnnxTensor | None, ...]:
        typed = [x.dtype for x in inputs if isinstance(x, Value | OnnxTensor)]

        def convert(x: Operand | None) -> OnnxTensor | None:
            if isinstance(x, Value | OnnxTensor):
                return self.tensor(x)
            return None if x is None else self.constant(x, typed[-1])

        return tuple(map(convert, inputs))

    def fresh(self, dtype: DType) -> OnnxTensor:
        return OnnxTensor(f"t{next(self._numbers)}", dtype)
