"""What a backend is. Provisional: it may change between releases.

The three steps match the three time scales: `prepare` and `compile` once per model, `bind` once
per input signature, and the bound function once per call.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar

from plait.errors import DeadlineError, InputError
from plait.ir import Array, Graph, Node, Sizes, Sources, describe

Prepared = TypeVar("Prepared")


class Watch:
    """Says when a call must stop. Whatever may run for long calls `check` every so often."""

    def __init__(
        self, timeout: float | None = None, cancelled: Callable[[], bool] | None = None
    ) -> None:
        self.is_armed = timeout is not None or cancelled is not None
        self._timeout = timeout
        self._cancelled = cancelled
        self._start = time.monotonic()

    def check(self) -> None:
        if self._timeout is not None and time.monotonic() - self._start > self._timeout:
            raise DeadlineError(f"the call did not finish within its timeout of {self._timeout} s")
        if self._cancelled and self._cancelled():
            raise DeadlineError("the call was cancelled")


UNWATCHED = Watch()

# Takes a cluster's inputs, C-contiguous and aligned, and never writes to them. Gives arrays of the
# same kind that nothing else refers to. Several threads may call it at once.
Bound: TypeAlias = Callable[[Sequence[Array], Watch], list[Array]]


class Executable(Protocol):
    def bind(self, sizes: Sizes) -> Bound:
        """Fix the symbolic dimensions, which have passed the graph's checks."""


class Backend(Protocol[Prepared]):
    name: str

    def supports(self, node: Node) -> bool | str:
        """True, or the reason why not. Control flow that no backend takes runs on the host."""

    def prepare(self, cluster: Graph) -> Prepared:
        """Fix shapes and layouts, and fuse. Every node of `cluster` is supported."""

    def compile(self, prepared: Prepared) -> Executable: ...


def bad_input(sources: Sources, cause: Exception) -> InputError:
    """The error for data that a node cannot take, worded alike on every backend."""
    return InputError(f"{describe(sources)}: {cause}")
