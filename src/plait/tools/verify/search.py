"""The search for the first node that is wrong.

A difference alone convicts nobody: it may be inherited, or be rounding that a threshold or a
cancellation has magnified. So a suspect is tried on the very inputs that the oracle gets, and is
acquitted if the oracle's own result moves about as far when those inputs are jittered.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from plait.ir import Sources
from plait.support.errors import InputError
from plait.tools.verify.engines import Engine
from plait.tools.verify.gaps import Gap, gap_between, jittered, tolerance_among
from plait.tools.verify.pieces import Cutter, Piece, Tensors


@dataclass(frozen=True)
class Finding:
    """The nodes that it takes to show a gap. The last one writes the tensor."""

    nodes: Sources
    gap: Gap
    is_fault: bool


class Search:
    def __init__(
        self, cutter: Cutter[Any], oracle: Engine, tolerance: float, stepped: Container[str] = ()
    ) -> None:
        """The oracle may round the `stepped` tensors to the next integer."""
        self.cutter, self._oracle = cutter, oracle
        self._tolerance, self._stepped = tolerance, stepped
        self._exposed = cutter.exposed()
        self.expected = oracle(self._exposed)
        self.compared: list[Gap] = []  # The tensors that `node_by_node` has passed so far.
        self._unfused: Tensors = {}  # What it has found them to be.

    def gaps(self, found: Tensors, piece: Piece[Any] | None = None) -> list[Gap]:
        """Between the oracle's tensors and those that a piece, or the whole model, has given."""
        nodes = (piece or self._exposed).nodes
        tolerance = self._tolerance_for([name for n in nodes for name in (*n.reads, *n.writes)])
        return _gaps(found, self.expected, tolerance)

    def node_by_node(self, subject: Engine) -> Iterator[Finding]:
        """Compare every tensor. Exposing them all keeps nodes from fusing."""
        try:
            found = subject(self._exposed)
        except InputError:
            return  # A wrong value has become a bad index, say. Shorter spans will still run.
        known = {name: array for name, array in found.items() if name in self.expected}
        self._unfused = known
        for index, node in enumerate(self.cutter.nodes):
            written = {name: known[name] for name in node.writes if name in known}
            tolerance = self._tolerance_for([*node.reads, *node.writes])
            gaps = _gaps(written, self.expected, tolerance)
            self.compared += gaps
            if suspicious := _wide(gaps):
                piece = self.cutter.single(index, known)
                fair = self._oracle(piece)
                own = self._unexplained(_wide(_gaps(written, fair, tolerance)), piece, fair)
                yield _finding(piece, (own or suspicious)[0], bool(own))

    def is_as_unfused(self, found: Tensors) -> bool:
        """Whether these results are those of `node_by_node`, which then accounts for them."""
        is_complete = found.keys() <= self._unfused.keys()
        return is_complete and not _wide(_gaps(found, self._unfused, self._tolerance))

    def span_by_span(self, subject: Engine) -> Iterator[Finding]:
        """Find the shortest runs of nodes that diverge when they are free to fuse."""

        @cache
        def wide(start: int, stop: int) -> list[Gap]:
            piece = self.cutter.span(start, stop, self.expected)
            try:
                return _wide(self.gaps(subject(piece), piece))
            except InputError as error:
                return [Gap(piece.outputs[-1], math.inf, 0.0, f"it fails: {error}")]

        done = 0
        while span := _shortest(done, len(self.cutter.nodes), wide):
            start, done = span  # What follows starts afresh, from the oracle's values.
            own = suspicious = wide(start, done)
            # Inner tensors are jittered too, since a tie between two of them may survive the rest.
            for cut in sorted({start, min(start + 1, done - 1), done - 1}, reverse=True):
                tail = self.cutter.span(cut, done, self.expected)
                own = self._unexplained(own, tail, self.expected)
            yield _finding(tail, (own or suspicious)[0], bool(own))

    def _unexplained(self, gaps: list[Gap], piece: Piece[Any], fair: Tensors) -> list[Gap]:
        """The gaps that rounding cannot explain. `fair` is the oracle's result for the piece."""
        gaps = [gap for gap in gaps if not (gap.tensor in self._stepped and gap.steps <= 1)]
        # Whole numbers are exact until something has been computed from them.
        for feeds in jittered(piece.feeds, spare_whole_numbers=len(piece.nodes) == 1):
            if not gaps:
                break
            moved = self._oracle(replace(piece, feeds=feeds))
            wobbles = {gap.tensor: gap.error for gap in _gaps(moved, fair, 0.0)}
            gaps = [gap for gap in gaps if not gap.is_explained_by(wobbles.get(gap.tensor, 0.0))]
        return gaps

    def _tolerance_for(self, names: Sequence[str]) -> float:
        tensors = {**self._exposed.feeds, **self.expected}
        return tolerance_among((tensors[n] for n in names if n in tensors), self._tolerance)


def _gaps(found: Tensors, expected: Tensors, tolerance: float) -> list[Gap]:
    return [gap_between(n, found[n], expected[n], tolerance) for n in found if n in expected]


def _wide(gaps: Sequence[Gap]) -> list[Gap]:
    return [gap for gap in gaps if gap.is_wide]


def _finding(piece: Piece[Any], gap: Gap, is_fault: bool) -> Finding:
    return Finding(tuple(node.source for node in piece.leading_to(gap.tensor)), gap, is_fault)


def _shortest(low: int, high: int, fails: Callable[[int, int], object]) -> tuple[int, int] | None:
    """Of the spans within these bounds that fail, one that ends first, and then starts last."""
    length = _least(high - low, lambda n: bool(fails(low, low + n)))
    if length is None:
        return None
    stop = low + length
    return stop - (_least(length, lambda n: bool(fails(stop - n, stop))) or length), stop


def _least(limit: int, holds: Callable[[int], bool]) -> int | None:
    """The least of 1 to `limit` that holds. Small numbers are cheap to try, so it doubles first."""
    cleared = 0
    while cleared < limit:
        trial = min(max(2 * cleared, 1), limit)
        if holds(trial):
            return bisect_left(range(trial), True, cleared + 1, key=holds)
        cleared = trial
    return None
