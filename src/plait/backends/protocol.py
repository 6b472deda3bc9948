"""What a backend is. Provisional: it may change between releases.

The three steps match the three time scales: `prepare` and `compile` once per model, `bind` once
per input signature, and the bound function once per call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar

from plait.errors import InputError
from plait.ir import Array, Graph, Node, Sizes, Sources, describe

Prepared = TypeVar("Prepared")

# Takes a cluster's inputs, C-contiguous and aligned, and never writes to them. Gives arrays of the
# same kind that nothing else refers to. Several threads may call it at once.
Bound: TypeAlias = Callable[[Sequence[Array]], list[Array]]


class Executable(Protocol):
    def bind(self, sizes: Sizes) -> Bound:
        """Fix the symbolic dimensions, which have passed the graph's checks."""


class Backend(Protocol[Prepared]):
    name: str

    def supports(self, node: Node) -> bool | str:
        """True, or the reason why not."""

    def prepare(self, cluster: Graph) -> Prepared:
        """Fix shapes and layouts, and fuse. Every node of `cluster` is supported."""

    def compile(self, prepared: Prepared) -> Executable: ...


def bad_input(sources: Sources, cause: Exception) -> InputError:
    """The error for data that a node cannot take, worded alike on every backend."""
    return InputError(f"{describe(sources)}: {cause}")
