"""Patterns over values, written like the expressions that they match.

    x = var("x")
    x * op(Sigmoid, x)

A name that occurs twice must match the same value. Commutative ops match either way round, and
a plain number matches a one-element constant that is that number, rounded to its type.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.ir import Node, Op, Value


class Match(NamedTuple):
    bound: Mapping[str, Value | Op] = {}
    nodes: tuple[Node, ...] = ()

    def bind(self, name: str | None, item: Value | Op) -> Iterator[Match]:
        if name is None or self.bound.get(name) == item:
            yield self
        elif name not in self.bound:
            yield Match({**self.bound, name: item}, self.nodes)


class Pattern(ABC):
    @abstractmethod
    def matches(self, value: Value, so_far: Match) -> Iterator[Match]:
        """Each way to extend `so_far` such that this pattern describes `value`."""

    def admits(self, kind: type, operands: tuple[type, ...] | None = None) -> bool:
        """Whether it could describe the result of such an op, on the results of such others.

        The kind of a constant or an input is `NoneType`.
        """
        return True

    def where(self, test: Callable[[Value], bool]) -> Pattern:
        return _Tested(self, test)

    def named(self, name: str) -> Pattern:
        return _Named(self, name)

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(self, other)

    def __add__(self, other: Pattern | float) -> Pattern:
        return op(ops.Add, self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return op(ops.Sub, self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return op(ops.Mul, self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return op(ops.Div, self, other)

    def __rtruediv__(self, other: float) -> Pattern:
        return op(ops.Div, other, self)


def var(name: str) -> Pattern:
    """Any value."""
    return _Leaf().named(name)


def const(name: str) -> Pattern:
    """Any constant."""
    return _Leaf(constant=True).named(name)


def scalar(name: str) -> Pattern:
    """Any constant of one element."""
    return _Leaf(constant=True, single=True).named(name)


def op(kind: type[Op], *inputs: Pattern | float, name: str | None = None) -> Pattern:
    """The result of an op of this kind, on any inputs if none are given. `name` binds the op."""
    return _Apply(kind, tuple(p if isinstance(p, Pattern) else _Number(p) for p in inputs), name)


@dataclass(frozen=True)
class _Leaf(Pattern):
    constant: bool = False
    single: bool = False

    def admits(self, kind: type, operands: tuple[type, ...] | None = None) -> bool:
        return not self.constant or kind is NoneType

    def matches(self, value: Value, so_far: Match) -> Iterator[Match]:
        if not self.constant or (value.scalar if self.single else value.data) is not None:
            yield so_far


@dataclass(frozen=True)
class _Number(Pattern):
    number: float

    def admits(self, kind: type, operands: tuple[type, ...] | None = None) -> bool:
        return kind is NoneType

    def matches(self, value: Value, so_far: Match) -> Iterator[Match]:
        number = self.number
        if value.dtype.kind == "f":
            number = np.asarray(number, value.dtype).item()
        if value.scalar == number:
            yield so_far


@dataclass(frozen=True)
class _Named(Pattern):
    pattern: Pattern
    name: str

    def admits(self, kind: type, operands: tuple[type, ...] | None = None) -> bool:
        return self.pattern.admits(kind, operands)

    def matches(self, value: Value, so_far: Match) -> Iterator[Match]:
        for match in so_far.bind(self.name, value):
            yield from self.pattern.matches(value, match)


@dataclass(frozen=True)
class _Tested(Pattern):
    pattern: Pattern
    test: Callable[[Value], bool]

    def admits(self, kind: type, operands: tuple[type, ...] | None = None) -> bool:
        return self.pattern.admits(kind, operands)

    def matches(self, value: Value, so_far: Match) -> Iterator[Match]:
        if self.test(value):
            yield from self.pattern.matches(value, so_far)


@dataclass(frozen=True)
class _Either(Pattern):
    first: Pattern
    second: Pattern

    def admits(self, kind: type, operands: tuple[type, ...] | None = None) -> bool:
        return self.first.admits(kind, operands) or self.second.admits(kind, operands)

    def matches(self, value: Value, so_far: Match) -> Iterator[Match]:
        yield from self.first.matches(value, so_far)
        yield from self.second.matches(value, so_far)


@dataclass(frozen=True)
class _Apply(Pattern):
    kind: type[Op]
    inputs: tuple[Pattern, ...]
    name: str | None

    def admits(self, kind: type, operands: tuple[type, ...] | None = None) -> bool:
        if not issubclass(kind, self.kind):
            return False
        if operands is None or not self.inputs:
            return True
        # Whether the op is commutative is left to `matches`.
        return len(operands) == len(self.inputs) and any(
            all(pattern.admits(each) for pattern, each in zip(self.inputs, order, strict=True))
            for order in (operands, operands[::-1])
        )

    def matches(self, value: Value, so_far: Match) -> Iterator[Match]:
        node = value.node
        if node is None or not isinstance(node.op, self.kind):
            return
        for match in Match(so_far.bound, (*so_far.nodes, node)).bind(self.name, node.op):
            if not self.inputs:
                yield match
            elif len(self.inputs) == len(node.inputs):
                yield from _match_all(self.inputs, node.inputs, match)
                if isinstance(node.op, ops.Elementwise) and node.op.commutative:
                    yield from _match_all(self.inputs, node.inputs[::-1], match)


def _match_all(
    patterns: Sequence[Pattern], values: Sequence[Value], so_far: Match
) -> Iterator[Match]:
    if not patterns:
        yield so_far
        return
    for match in patterns[0].matches(values[0], so_far):
        yield from _match_all(patterns[1:], values[1:], match)
