"""Ensembles of decision trees."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from plait.ir import F64, I32, Array, Needs, TensorType
from plait.ops.primitive import Primitive

Aggregate: TypeAlias = Literal["sum", "min", "max"]
_UFUNCS: dict[Aggregate, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
IDENTITIES: dict[Aggregate, float] = {"sum": 0.0, "min": math.inf, "max": -math.inf}
# `evaluate` gathers about this many votes at a time, so that its temporaries stay in the cache.
_VOTES_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class TreeEnsemble(Primitive):
    """For each row of x [rows, features], the votes of the leaves that it reaches: [rows, targets].

    Every split asks whether a feature lies in a closed interval, which a NaN never does. The other
    inputs are flat tables, in which a link is a split's number, or `~n` for leaf n.

    | Table | Shape | Holds |
    |---|---|---|
    | roots | [trees] | Links |
    | features | [splits] | What each split reads |
    | bounds | [splits, 2] | The least and the greatest value for which it is true, in x's type |
    | children | [splits, 2] | The links to follow if it is false, and if it is true |
    | weights | [leaves, width] | Each leaf's votes, padded with the aggregate's identity |
    | ballots | [leaves, width] | Their targets. Without this table, column i is for target i. |

    Sums are taken in float64 and rounded once. A target without a vote gets the identity. Splits
    may share children, but whoever builds the op keeps all indices in range and the links free of
    cycles: generated code tests neither.
    """

    targets: int
    aggregate: Aggregate = "sum"

    def infer(
        self,
        need: Needs,
        x: TensorType,
        roots: TensorType,
        features: TensorType,
        bounds: TensorType,
        children: TensorType,
        weights: TensorType,
        ballots: TensorType | None = None,
    ) -> TensorType:
        need.kind("f", x, bounds)
        need.kind("f", weights)
        need.that(x.rank == 2, f"expected a matrix, found {x}")
        fits = (
            {roots.dtype, features.dtype, children.dtype} == {I32}
            and (roots.rank, features.rank, weights.rank) == (1, 1, 2)
            and bounds.shape == children.shape == (*features.shape, 2)
            and (
                ballots == TensorType(I32, weights.shape)
                if ballots
                else weights.shape[1] == self.targets
            )
        )
        need.that(fits, "its tables do not fit each other")
        return TensorType(weights.dtype, (x.shape[0], self.targets))

    def evaluate(
        self,
        x: Array,
        roots: Array,
        features: Array,
        bounds: Array,
        children: Array,
        weights: Array,
        ballots: Array | None = None,
    ) -> Array:
        scores = np.full((len(x), self.targets), IDENTITIES[self.aggregate])
        step = _VOTES_AT_ONCE // max(roots.size * weights.shape[1], 1) + 1
        for start in range(0, len(x), step):
            totals = scores[start : start + step]
            leaves = _leaves_reached(x[start : start + step], roots, features, bounds, children)
            votes = weights.take(leaves, 0).astype(F64)
            targets = np.arange(self.targets) if ballots is None else ballots.take(leaves, 0)
            cells = targets + self.targets * np.arange(len(totals))[:, None, None]
            cells = np.broadcast_to(cells, votes.shape)
            _UFUNCS[self.aggregate].at(totals.reshape(-1), cells.ravel(), votes.ravel())
        return scores


def typical_depth(trees: int, splits: int) -> int:
    """A guess at the steps from a root to a leaf. Grown trees are deeper than balanced ones."""
    return 1 + (splits // max(trees, 1)).bit_length() * 3 // 2


def _leaves_reached(
    x: Array, roots: Array, features: Array, bounds: Array, children: Array
) -> Array:
    """[rows, trees]. All walks descend together, and each drops out when it reaches a leaf."""
    elements, links = x.ravel(), np.tile(roots, len(x))
    walks = np.flatnonzero(links >= 0)
    at, row_starts = links[walks].astype(np.intp), walks // max(roots.size, 1) * x.shape[1]
    while walks.size:
        value, (low, high) = elements.take(row_starts + features.take(at)), bounds.take(at, 0).T
        at = children.take(2 * at + ((low <= value) & (value <= high))).astype(np.intp)
        if (ended := at < 0).any():
            links[walks] = at
            going = np.flatnonzero(~ended)
            walks, at, row_starts = walks.take(going), at.take(going), row_starts.take(going)
    return ~links.reshape(len(x), roots.size)
