"""Registers operators that ONNX's checker cannot judge, since it lacks or deprecates their schema.

The lowering's signature stands in for one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, cast

from plait.frontends.onnx.operators.registry import Function, NoLowering, lowers
from plait.ir import Value
from plait.ops import Builder


def _list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(isinstance(x, kind) for x in value)


# For each annotation that an attribute may have, its name in an error and its test.
_KINDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "int": ("an integer", lambda value: isinstance(value, int)),
    "float": ("a float", lambda value: isinstance(value, float)),
    "str": ("a string", lambda value: isinstance(value, str)),
    "Sequence[int]": ("a list of integers", _list_of(int)),
    "Attribute": ("a list of integers", _list_of(int)),
    "Sequence[float]": ("a list of floats", _list_of(float)),
}


def lowers_unschemed(name: str, since: int = 1) -> Callable[[Function], Function]:
    """As `lowers`. Inputs past those that the function takes are refused as not covered."""

    def register(function: Function) -> Function:
        lowers(name, since)(checked(function))
        return function

    return register


def checked(function: Function, instead: Callable[..., Any] | None = None) -> Function:
    """Holds each node to the signature of `function`. Then calls that, or the one `instead`."""
    _, *parameters = inspect.signature(function).parameters.values()
    inputs = [each for each in parameters if each.kind is not each.KEYWORD_ONLY]
    attributes = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}

    @wraps(function)
    def call(b: Builder, /, *given: Value | None, **named: Any) -> Value | Sequence[Value]:
        _check_inputs(b, inputs, given)
        _check_attributes(b, attributes, named)
        lowering: Callable[..., Value | Sequence[Value]] = instead or function
        return lowering(b, *given[: len(inputs)], **named)

    return cast(Function, call)


def lowers_microsoft(name: str) -> Callable[[Function], Function]:
    return lowers_unschemed(f"com.microsoft.{name}")


def _check_inputs(
    b: Builder, expected: Sequence[inspect.Parameter], given: Sequence[Value | None]
) -> None:
    for position, parameter in enumerate(expected):
        present = position < len(given) and given[position] is not None
        optional = parameter.annotation == "Value | None" and (
            position < len(given) or parameter.default is None
        )
        b.need.that(present or optional, f"its input {position} ({parameter.name}) is missing")
    for position in range(len(expected), len(given)):
        if given[position]:
            raise NoLowering(f"its input {position} has no lowering")


def _check_attributes(
    b: Builder, expected: Mapping[str, inspect.Parameter], given: Mapping[str, Any]
) -> None:
    for name, value in given.items():
        if name not in expected:
            raise NoLowering(f"the attribute {name!r} has no lowering")
        kind, fits = _KINDS[expected[name].annotation.removesuffix(" | None")]
        b.need.that(fits(value), f"expected {kind} as its attribute {name!r}, found {value!r}")
    for name, parameter in expected.items():
        optional = parameter.default is not parameter.empty
        b.need.that(optional or name in given, f"its attribute {name!r} is missing")
