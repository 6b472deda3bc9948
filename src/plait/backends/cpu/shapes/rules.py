"""The table of the ops that the CPU backend runs: for each, when it can, and on what shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from plait.backends.cpu.formula import Formula
from plait.backends.cpu.shapes.schedule import Schedule
from plait.backends.tensor import Tensor
from plait.ir import F32, Node, Op, Value, dims, elements

if TYPE_CHECKING:
    from plait.backends.cpu.shapes.fixer import Fixer

# Takes a site, the op and a tensor for each input. It adds steps, and gives the result or results.
Lower = TypeVar("Lower", bound=Callable[..., Tensor | Sequence[Tensor]])
# Gives the reason why a node cannot run, if there is one.
Refusal = Callable[[Node], str | None]


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Tensor | Sequence[Tensor]]
    refusal: Refusal
    takes_epilogue: bool


RULES: dict[type[Op], Rule] = {}


def any_type(node: Node) -> str | None:
    return None


def float32_only(node: Node) -> str | None:
    dtype = node.output.dtype
    return None if dtype == F32 else f"no kernel for {node.op.name} on {dtype}"


def native_types(node: Node) -> str | None:
    for value in node.inputs + node.outputs:
        if not elements.is_native(value.dtype):
            return f"no kernel for {node.op.name} on {value.dtype}"
    return None


def shapes_for(
    *kinds: type[Op], refusal: Refusal = any_type, takes_epilogue: bool = False
) -> Callable[[Lower], Lower]:
    """A rule that `takes_epilogue` writes through `Site.result`, and not to `Site.new`."""

    def register(lower: Lower) -> Lower:
        RULES.update(dict.fromkeys(kinds, Rule(lower, refusal, takes_epilogue)))
        return lower

    return register


@dataclass(frozen=True)
class Result:
    """Where a kernel's results go, and through what. The operands have the shape of `out`."""

    out: Tensor
    operands: Sequence[Tensor]
    formula: Formula

    @property
    def tensors(self) -> list[Tensor]:
        return [self.out, *self.operands]


@dataclass(frozen=True)
class Site:
    """One node, as its rule sees it."""

    fixer: Fixer
    node: Node
    formula: Formula
    operands: Sequence[Tensor]  # Of the formula.

    @property
    def s(self) -> Schedule:
        return self.fixer.s

    @property
    def value(self) -> Value:
        return self.node.output

    def new(self, order: Sequence[int] = ()) -> Tensor:
        """Memory for the node's result. With channels last, it may lie within a padded tensor."""
        return self.fixer.allocate(self.value, order)

    def result(self, order: Sequence[int] = ()) -> Result:
        aligned = [operand.broadcast(self.value.shape) for operand in self.operands]
        return Result(self.fixer.allocate_part(self.value, order), aligned, self.formula)

    def order_like(self, inputs: Sequence[Tensor]) -> Sequence[int]:
        """The order of the input that matters most: a computed one, and not a broadcast."""
        value = self.value
        whole = [x for x in inputs if x.rank == value.rank and not x.is_broadcast]
        if value in self.fixer.graph.outputs or not whole:
            return ()
        largest = max(
            whole, key=lambda x: (dims.typical(dims.product(x.shape)), x.buffer.data is None)
        )
        # An axis that is short here but long in the result has no place in the order.
        stretched = any(a == 1 != b for a, b in zip(largest.shape, value.shape, strict=True))
        return () if stretched else largest.order
