"""Counts what a builder and those of its regions make: a small file can ask for any amount."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from plait.support.errors import UnsupportedError
from plait.support.limits import MAX_NESTING, MAX_OPS, MAX_REGIONS

_STANDARD_LEVELS = 4


class Tally:
    def __init__(self) -> None:
        self._ops = self._regions = self._depth = 0
        self.folded_bytes = 0

    def count_ops(self, count: int = 1) -> None:
        self._ops += count
        if self._ops > MAX_OPS:
            raise UnsupportedError(f"the model unfolds into more than {MAX_OPS:,} ops")

    @contextmanager
    def inside_node(self) -> Iterator[None]:
        """A subgraph that is passed to a function may be used more, and deeper, than it seems."""
        self.count_ops()
        self._depth += 1
        try:
            # Operators that the standard defines as functions add a few levels to the file's own.
            if self._depth > MAX_NESTING + _STANDARD_LEVELS:
                raise UnsupportedError(f"functions and subgraphs nest more than {MAX_NESTING} deep")
            yield
        finally:
            self._depth -= 1

    def count_region(self, depth: int) -> None:
        """Deep ones weigh more, since it is nested loops that multiply the work."""
        self._regions += depth
        if self._regions > MAX_REGIONS:
            raise UnsupportedError(
                f"the model unfolds into more than {MAX_REGIONS:,} branches and bodies of loops"
            )
