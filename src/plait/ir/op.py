"""The interface between the IR and the ops, which `plait.ops` defines."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from plait.errors import UnsupportedError
from plait.ir import dims
from plait.ir.checks import Needs
from plait.ir.dims import Poly, Sizes
from plait.ir.source import describe
from plait.ir.types import TensorType

if TYPE_CHECKING:
    from plait.ir.graph import Graph

T = TypeVar("T")


@dataclass(frozen=True)
class Op(ABC):
    """An operation and its attributes. Equal ops on equal inputs give equal results."""

    @abstractmethod
    def infer(
        self, need: Needs, *inputs: Any, **kwargs: Any
    ) -> TensorType | tuple[TensorType, ...]:
        """Check the inputs' types, and give the type of each result."""

    def result_types(self, need: Needs, *inputs: TensorType) -> tuple[TensorType, ...]:
        inferred = self.infer(need, *inputs)
        types = inferred if isinstance(inferred, tuple) else (inferred,)
        for type_ in types:
            if type_.is_too_large:
                raise UnsupportedError(f"{describe(need.sources)}: {type_} is too large a tensor")
        return types

    def specialise(self, sizes: Sizes) -> Self:
        """This op with numbers in place of the symbolic dimensions among its attributes."""
        return _substitute(self, sizes)

    @property
    def is_static(self) -> bool:
        return not self.symbols

    @property
    def symbols(self) -> set[str]:
        """The symbols among its attributes."""
        found: set[str] = set()

        def note(dim: Poly) -> int:
            found.update(dims.symbols(dim))
            return 0

        _substitute(self, note)
        return found

    @property
    def regions(self) -> tuple[Graph, ...]:
        """The graphs inside it: a loop's body, or the branches of a choice."""
        return ()

    @property
    def name(self) -> str:
        return type(self).__name__


def _substitute(value: T, evaluate: Callable[[Poly], int]) -> T:
    result: Any = value
    if isinstance(value, Poly):
        result = evaluate(value)
    elif isinstance(value, tuple):
        result = tuple(_substitute(item, evaluate) for item in value)
    elif is_dataclass(value):
        changes = {f.name: _substitute(getattr(value, f.name), evaluate) for f in fields(value)}
        result = replace(result, **changes)
    return cast(T, result)
