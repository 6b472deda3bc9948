"""What a lowering may ask of the import around it: the state, and other subgraphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from plait.frontends.tflite.contents import Subgraph, Tensor
from plait.frontends.tflite.structure import Structure
from plait.ir import Value
from plait.ops import Builder

# A variable tensor, or the number of a resource variable.
Variable: TypeAlias = Tensor | int
State: TypeAlias = dict[Variable, Value]


@dataclass
class Context:
    """What all the scopes of one import share."""

    structure: Structure
    pins: Mapping[str, str]
    resources: list[tuple[str, str]] = field(default_factory=list)  # Containers and names.
    initialisers: set[Subgraph] = field(default_factory=set)  # Those that have run.


class Caller(Protocol):
    """The scope of the subgraph that holds an operator."""

    context: Context
    state: State

    def call(
        self, number: int, b: Builder, state: State, inputs: Sequence[Value]
    ) -> list[Value]: ...

    def assign(self, variable: Variable, value: Value) -> None: ...
