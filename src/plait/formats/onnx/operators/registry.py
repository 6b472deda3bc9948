"""The table of lowerings, and how a node's inputs and attributes reach one.

A lowering takes the builder, the inputs by position and the attributes by name. Where a later
opset turned an attribute into an input, one parameter serves both.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from plait.errors import ModelError, UnsupportedError
from plait.ir import Dim, Poly, Value, dims
from plait.ops import Builder, contents

Function = TypeVar("Function", bound=Callable[..., Value | Sequence[Value]])
Ints: TypeAlias = Value | Sequence[int]


@dataclass(frozen=True)
class Lowering:
    since: int
    function: Callable[..., Value | Sequence[Value]]
    parameters: frozenset[str]
    variadic: bool

    def __call__(
        self,
        b: Builder,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, Any],
        output_count: int,
    ) -> Sequence[Value]:
        if unknown := sorted(attributes.keys() - self.parameters):
            raise UnsupportedError(f"the attribute {unknown[0]!r} is not supported")
        if None in inputs and self.variadic:
            raise ModelError(f"its input {inputs.index(None)} has no name")
        if "output_count" in self.parameters:
            attributes = {**attributes, "output_count": output_count}
        results = self.function(b, *inputs, **attributes)
        return [results] if isinstance(results, Value) else results


_LOWERINGS: dict[str, list[Lowering]] = {}


def lowers(name: str, since: int = 1) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        variadic = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
        lowering = Lowering(since, function, frozenset(parameters), variadic)
        _LOWERINGS.setdefault(name, []).append(lowering)
        return function

    return register


def find_lowering(name: str, opset: int = sys.maxsize) -> Lowering | None:
    candidates = (each for each in _LOWERINGS.get(name, ()) if each.since <= opset)
    return max(candidates, key=lambda each: each.since, default=None)


def operator_names() -> list[str]:
    return sorted(_LOWERINGS)


def sizes(b: Builder, given: Ints, role: str) -> list[Dim]:
    """The integers in an attribute, or in an input that depends on shapes alone."""
    if not isinstance(given, Value):
        return list(given)
    b.need.kind("i", given.type)
    known = contents(given) if given.data is None else given.data.astype(object)
    if known is None:
        raise UnsupportedError(f"its {role} must be computed from constants and shapes alone")
    return list(known.flat)


def integers(b: Builder, given: Ints, role: str) -> tuple[int, ...]:
    """The integers in an attribute or a constant input."""
    values = sizes(b, given, role)
    if any(isinstance(value, Poly) for value in values):
        raise UnsupportedError(f"its {role} must be constant, found {values}")
    return dims.known(values)


def axes_of(b: Builder, given: Ints, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front."""
    axes = tuple(b.need.axis(axis, rank) for axis in integers(b, given, "axes"))
    b.need.that(len(set(axes)) == len(axes), f"the axes {list(axes)} repeat")
    return axes
