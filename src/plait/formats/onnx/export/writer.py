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
    I64,
    Array,
    Dim,
    DType,
    Graph,
    Node,
    Op,
    Poly,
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


class Tensor(NamedTuple):
    """A name in the ONNX graph."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class Operator:
    """An ONNX node. An input that is left out is None."""

    op_type: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    attributes: dict[str, Any]


class Guard(NamedTuple):
    """Indices from data, `count` in number, that address an axis of `size`."""

    sources: Sources
    size: Dim
    count: Dim


# A plain number takes the type of the last tensor beside it.
Operand: TypeAlias = Value | Tensor | float
Form: TypeAlias = Callable[..., Tensor | None]

_FORMS: dict[type[Op], list[Form]] = {}


def form(*op_types: type[Op], fused: bool = False) -> Callable[[Form], Form]:
    """Register a function of the writer, the op and its inputs. It may decline by giving None.

    One that is `fused` covers a special case or a pattern, and is tried before the general one. A
    composite that none takes is written as its decomposition.
    """

    def register(function: Form) -> Form:
        for op_type in op_types:
            forms = _FORMS.setdefault(op_type, [])
            forms.insert(0 if fused else len(forms), function)
        return function

    return register


class Writer:
    """A form may write a whole pattern that ends in its node. What is left unread is dropped."""

    def __init__(self, graph: Graph) -> None:
        self.operators: list[Operator] = []
        self.inputs = [Tensor(f"x{i}", value.dtype) for i, value in enumerate(graph.inputs)]
        self.constants: dict[Tensor, Array] = {}
        self.given: dict[Dim, Tensor] = {}
        self.guards: list[tuple[Guard, Tensor]] = []
        self.node: Node  # The one being written.
        self._graph = graph
        self._uses = graph.use_counts()
        self._numbers = itertools.count()
        self._written = dict(zip(graph.inputs, self.inputs, strict=True))
        self._known: dict[Hashable, Tensor] = {}

    def write(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            tensor = self._in_form(node)
            self._written[node.output] = tensor

    def _in_form(self, node: Node) -> Tensor:
        self.node = node
        if isinstance(node.op, HostOp):
            raise NoForm("left to the host")
        for value in (*node.inputs, *node.outputs):
            if not (elements.is_native(value.dtype) or elements.is_half(value.dtype)):
                raise NoForm(f"tensors of {value.dtype} are not exported")
        for function in _FORMS.get(type(node.op), ()):
            if tensor := function(self, node.op, *node.inputs):
                return tensor
        if isinstance(node.op, Composite):
            return self.built(node.op.decompose, *node.inputs)
        raise NoForm(f"{node.op.name} of {node.output.dtype} has no exact form in ONNX")

    def built(self, build: Callable[..., Value], *inputs: Value) -> Tensor:
        """Write what a function of a builder makes of `inputs`."""
        node, b = self.node, Builder()
        b.sources = node.sources
        stand_ins = [x if x.data is not None else Value(x.type) for x in inputs]
        self._written.update(zip(stand_ins, map(self.tensor, inputs), strict=True))
        body = b.graph(stand_ins, [build(b, *stand_ins)])
        self._uses.update(body.use_counts())
        self.write(body.nodes)
        self.node = node
        return self.tensor(body.outputs[0])

    def feeder(self, value: Value, op_type: type[AnyOp]) -> tuple[AnyOp, Sequence[Value]] | None:
        """The op that makes `value` and its inputs, if it is of this type and has one reader."""
        if value.node and isinstance(value.node.op, op_type) and self._uses[value] == 1:
            return value.node.op, value.node.inputs
        return None

    def tensor(self, value: Value | Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if value.data is not None and value not in self._written:
            self._written[value] = self.constant(value.data)
        return self._written[value]

    def constant(self, data: ArrayLike, dtype: DType | None = None) -> Tensor:
        with np.errstate(over="ignore"):
            array = np.asarray(data, dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= SMALL else id(array)
        if key not in self._known:
            self._known[key] = self._fresh(array.dtype)
            self.constants[self._known[key]] = array
        return self._known[key]

    def op(
        self, op_type: str, *inputs: Operand | None, dtype: DType | None = None, **attributes: Any
    ) -> Tensor:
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
    ) -> tuple[Tensor, ...]:
        outputs = tuple(map(self._fresh, dtypes))
        self.operators.append(Operator(op_type, self._operands(inputs), outputs, attributes))
        return outputs

    def chain(self, op_type: str, operands: Iterable[Tensor]) -> Tensor:
        return reduce(lambda a, b: self.op(op_type, a, b), operands)

    def test(self, op_type: str, *inputs: Operand) -> Tensor:
        return self.op(op_type, *inputs, dtype=BOOL)

    def where(self, condition: Value | Tensor, a: Operand, b: Operand) -> Tensor:
        dtype = next(x.dtype for x in (a, b) if isinstance(x, Value | Tensor))
        return self.op("Where", condition, a, b, dtype=dtype)

    def cast(self, x: Value | Tensor, dtype: DType) -> Tensor:
        return self.tensor(x) if x.dtype == dtype else self.op("Cast", x, dtype=dtype, to=dtype)

    def reshape(self, x: Value | Tensor, shape: Iterable[Dim]) -> Tensor:
        return self.op("Reshape", x, self.sizes(shape), allowzero=1)

    def sizes(self, sizes: Iterable[Dim]) -> Tensor:
        """Dimensions as a vector of int64."""
        sizes = tuple(sizes)
        if all(isinstance(size, int) for size in sizes):
            return self.constant(dims.known(sizes), I64)
        if sizes not in self._known:
            if len(sizes) > 1:
                made = self.op("Concat", *(self.sizes([size]) for size in sizes), axis=0)
            else:
                made = self._dimension(*sizes)
            self._known[sizes] = made
        return self._known[sizes]

    def size(self, size: Dim) -> Tensor:
        """A dimension as a scalar of int64."""
        if isinstance(size, int):
            return self.constant(size, I64)
        return self.reshape(self.sizes([size]), ())

    def _dimension(self, size: Dim) -> Tensor:
        """An input's extent, a polynomial in such, or else a number that the host must give."""
        assert isinstance(size, Poly)
        for value, tensor in zip(self._graph.inputs, self.inputs, strict=True):
            if size in value.shape:
                axis = value.shape.index(size)
                return self.op("Shape", tensor, dtype=I64, start=axis, end=axis + 1)
        match size.terms:
            case (((_,), 1),):
                self.given[size] = Tensor(f"s{len(self.given)}", I64)
                return self.given[size]
        terms = []
        for monomial, coefficient in size.terms:
            factors: list[Dim] = [Poly((((atom,), 1),)) for atom in monomial]
            factors += [coefficient] if coefficient != 1 or not factors else []
            terms.append(self.chain("Mul", (self.sizes([factor]) for factor in factors)))
        return self.chain("Add", terms)

    def _operands(self, inputs: Sequence[Operand | None]) -> tuple[Tensor | None, ...]:
        typed = [x.dtype for x in inputs if isinstance(x, Value | Tensor)]

        def convert(x: Operand | None) -> Tensor | None:
            if isinstance(x, Value | Tensor):
                return self.tensor(x)
            return None if x is None else self.constant(x, typed[-1])

        return tuple(map(convert, inputs))

    def _fresh(self, dtype: DType) -> Tensor:
        return Tensor(f"t{next(self._numbers)}", dtype)
