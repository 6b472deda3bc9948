"""What a TFLite file holds, once every index in it is known to be in range."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias

from plait.frontends.tflite.schema import held_as
from plait.ir import Array, DType, Source

# A shape, with None for each size that may vary.
Pattern: TypeAlias = tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Quantisation:
    """An integer q stands for (q - zero point) * scale.

    There is one pair for the tensor, or one for each position along `axis`.
    """

    scales: Array  # A vector of float32: finite, and none negative.
    zero_points: Array  # A vector of int64, as long.
    axis: int = 0

    @property
    def is_per_channel(self) -> bool:
        return self.scales.size > 1

    def agrees_with(self, other: Quantisation | None) -> bool:
        return (
            other is not None
            and self.scales.tolist() == other.scales.tolist()
            and self.zero_points.tolist() == other.zero_points.tolist()
            and (self.axis == other.axis or not self.is_per_channel)
        )


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str  # No other in its subgraph has it.
    element: str  # One of `schema.ELEMENT_TYPES`.
    shape: tuple[int, ...]
    dynamic_axes: frozenset[int] = frozenset()
    data: Array | None = None  # A constant's: dense, and with one element in a byte at least.
    quantisation: Quantisation | None = None
    is_variable: bool = False
    obstacle: str = ""  # Why no operator can use it.

    @property
    def dtype(self) -> DType:
        return held_as(self.element)

    @property
    def pattern(self) -> Pattern:
        return tuple(None if axis in self.dynamic_axes else n for axis, n in enumerate(self.shape))

    @property
    def is_internal(self) -> bool:
        """Whether it is held in a form of the importer's own, which no caller may see."""
        return self.element in ("complex64", "resource")


@dataclass(frozen=True, eq=False)
class Operator:
    name: str  # That of its first output.
    type: str  # A built-in operator's name in the schema, or a custom one's code.
    is_custom: bool
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    intermediates: Sequence[Tensor]
    options: SimpleNamespace  # Under the names in `schema.LAYOUTS`.
    custom_options: bytes

    @property
    def source(self) -> Source:
        return Source(self.name, self.type)

    @property
    def subgraphs(self) -> list[int]:
        """The numbers of those that it runs."""
        return [n for name, n in vars(self.options).items() if name.endswith("subgraph_index")]


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: Sequence[Tensor]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    operators: Sequence[Operator]  # In the order in which they run.


class Signature(NamedTuple):
    key: str
    subgraph: Subgraph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


class Contents(NamedTuple):
    subgraphs: Sequence[Subgraph]
    signatures: Sequence[Signature]

    def state_names(self, resources: Sequence[tuple[str, str]] = ()) -> dict[Tensor | int, str]:
        """For each variable tensor and resource, one that is the same in all entry points."""
        names: dict[Tensor | int, str] = {
            tensor: f"#variable {number}:{index}"
            for number, subgraph in enumerate(self.subgraphs)
            for index, tensor in enumerate(subgraph.tensors)
            if tensor.is_variable
        }
        names.update((number, f"#resource {key!r}") for number, key in enumerate(resources))
        return names
