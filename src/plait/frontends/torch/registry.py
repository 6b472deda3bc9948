"""The table of lowerings, and what one is given.

A lowering takes an `AtenCall` and then the operator's own arguments, with a `Value` for each tensor
and a dimension for each symbolic integer. It declines a form by raising `UnsupportedError`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx

from plait.frontends.torch.sizes import Symbols
from plait.ir import DType, Poly, Shape, TensorType, Value
from plait.ops import Builder

# It gives a value, or a sequence in which None stands for a result that it does not compute.
Lowering = Callable[..., Any]
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str) -> Callable[[L], L]:
    """A name is one overload, as in `"add.Tensor"`, or all of them, as in `"add"`.

    Outside ATen it starts with its namespace, as in `"higher_order.cond"`.
    """

    def register(lowering: L) -> L:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def name_of(target: Any) -> str:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removeprefix("aten.")
    return str(getattr(target, "__name__", target))


def lowering_of(target: Any) -> Lowering | None:
    if not isinstance(target, torch._ops.OperatorBase):
        return None
    name = name_of(target)
    return LOWERINGS.get(name) or LOWERINGS.get(name.rpartition(".")[0])


def as_tensor(b: Builder, given: Value | Poly | float) -> Value:
    if isinstance(given, Value):
        return given
    return b.extents(given) if isinstance(given, Poly) else b.constant(given)


@dataclass(frozen=True)
class AtenCall:
    """One node. PyTorch has worked out its results' types already."""

    b: Builder
    symbols: Symbols
    node: fx.Node
    run_region: Callable[[Builder, Symbols, fx.GraphModule, Sequence[Any]], Any]

    def result(self, index: int = 0) -> TensorType:
        example = self.node.meta["val"]
        return self.symbols.type_of(
            example[index] if isinstance(example, list | tuple) else example
        )

    @property
    def dtype(self) -> DType:
        return self.result().dtype

    @property
    def shape(self) -> Shape:
        return self.result().shape

    def operand(self, given: Value | Poly | float, dtype: DType | None = None) -> Value:
        """A tensor, a size or a number, as a tensor of `dtype`: by default, of the result's."""
        return self.b.cast(as_tensor(self.b, given), dtype or self.dtype)
