"""Ensembles of decision trees."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntFlag
from typing import Literal, TypeAlias

import numpy as np

from plait.ir import I32, Array, Needs, TensorType
from plait.ops.primitive import Primitive

Aggregate: TypeAlias = Literal["sum", "min", "max"]
# `evaluate` gathers about this many votes at a time, so that its temporaries stay in the cache.
_VOTES_AT_ONCE = 1 << 16


class Outcome(IntFlag):
    """How a feature compares with a threshold."""

    LESS = 1
    EQUAL = 2
    GREATER = 4
    MISSING = 8  # The feature is NaN.


@dataclass(frozen=True)
class TreeEnsemble(Primitive):
    """For each row of x [rows, features], the votes of the leaves that it reaches: [rows, targets].

    The other inputs are flat tables. A link is a split's number, or `~n` for leaf n.

    | Table | Shape | Holds |
    |---|---|---|
    | roots | [trees] | Links |
    | features, thresholds | [splits] | What each split compares |
    | tests | [splits] | The `Outcome`s for which it is true, as uint8 |
    | children | [splits, 2] | The links to follow if it is false, and if it is true |
    | ballots | [leaves, width] | The targets that a leaf votes for, padded with `targets` |
    | weights | [leaves, width] | Those votes |

    Sums are taken in float64 and rounded once. A target without a vote gets zero. Splits may share
    children, but whoever builds the op keeps the links in range and free of cycles.
    """

    targets: int
    aggregate: Aggregate = "sum"

    def infer(
        self,
        need: Needs,
        x: TensorType,
        roots: TensorType,
        features: TensorType,
        thresholds: TensorType,
        tests: TensorType,
        children: TensorType,
        ballots: TensorType,
        weights: TensorType,
    ) -> TensorType:
        need.kind("f", x, thresholds)
        need.kind("f", weights)
        need.that(x.rank == 2, f"expected a matrix, found {x}")
        fits = (
            {roots.dtype, features.dtype, children.dtype, ballots.dtype} == {I32}
            and tests.dtype == np.uint8
            and (roots.rank, features.rank, ballots.rank) == (1, 1, 2)
            and features.shape == thresholds.shape == tests.shape
            and children.shape == (*features.shape, 2)
            and ballots.shape == weights.shape
        )
        need.that(fits, "the tables of its trees do not fit each other")
        return TensorType(weights.dtype, (x.shape[0], self.targets))

    def evaluate(self, x: Array, roots: Array, *tables: Array) -> Array:
        *splits, ballots, weights = tables
        scores = np.empty((len(x), self.targets))
        step = _VOTES_AT_ONCE // max(roots.size * ballots.shape[1], self.targets, 1) + 1
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            leaves = _leaves_reached(x[rows], roots, *splits)
            scores[rows] = self._tally(ballots.take(leaves, 0), weights.take(leaves, 0))
        return scores

    def _tally(self, ballots: Array, weights: Array) -> Array:
        """Both are [rows, trees, width]. A spare column takes the padding."""
        rows, columns = len(ballots), self.targets + 1
        cells = (ballots + columns * np.arange(rows)[:, None, None]).ravel()
        totals: Array
        if self.aggregate == "sum":
            totals = np.bincount(cells, weights.ravel(), rows * columns)
        else:
            totals = np.zeros(rows * columns, weights.dtype)
            totals[cells] = weights.ravel()
            extreme = np.minimum if self.aggregate == "min" else np.maximum
            extreme.at(totals, cells, weights.ravel())
        return totals.reshape(rows, columns)[:, :-1]


def _leaves_reached(
    x: Array, roots: Array, features: Array, thresholds: Array, tests: Array, children: Array
) -> Array:
    """[rows, trees]. All walks descend together, and each drops out when it reaches a leaf."""
    elements, links = x.ravel(), np.tile(roots, len(x))
    walks = np.flatnonzero(links >= 0)
    at, row_starts = links[walks].astype(np.intp), walks // max(roots.size, 1) * x.shape[1]
    while walks.size:
        value, threshold = elements.take(row_starts + features.take(at)), thresholds.take(at)
        outcome = (value < threshold).view(np.uint8)
        outcome |= (value == threshold).view(np.uint8) * np.uint8(Outcome.EQUAL)
        outcome |= (value > threshold).view(np.uint8) * np.uint8(Outcome.GREATER)
        outcome |= np.isnan(value).view(np.uint8) * np.uint8(Outcome.MISSING)
        at = children.take(2 * at + (tests.take(at) & outcome != 0)).astype(np.intp)
        if (ended := at < 0).any():
            links[walks] = at
            going = np.flatnonzero(~ended)
            walks, at, row_starts = walks.take(going), at.take(going), row_starts.take(going)
    return ~links.reshape(len(x), roots.size)
